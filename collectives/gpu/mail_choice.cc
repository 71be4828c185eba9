#include "collectives/gpu/mail_choice.h"

#include <algorithm>

namespace rccl {

bool ChooseMail(const Bundle& bundle, std::span<const Port> mail_ports, MailArguments& mail) {
  if (bundle.queues.size() > std::min(MailArguments::kMaxLetters, mail.layouts.slots.lanes)) {
    return false;
  }
  MailArguments::Letter* letter = mail.letters;
  for (const Queue& queue : bundle.queues) {
    const Message& message = bundle.messages[queue.first];
    if (queue.count != 1 || queue.reach == Queue::kFar ||
        Courier::Borrows(mail.layouts, queue.reach, message.size_bytes)) {
      return false;
    }
    *letter++ =
        queue.reach == Queue::kSelf
            ? MailArguments::Letter{queue, {}, message, bundle.messages[queue.first + 1].data}
            : MailArguments::Letter{queue, mail_ports[queue.link], message, nullptr};
  }
  return true;
}

}  // namespace rccl
