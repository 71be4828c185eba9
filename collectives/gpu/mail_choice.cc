#include "collectives/gpu/mail_choice.h"

#include <algorithm>

namespace rccl {

bool AreLetters(const Bundle& bundle, const MailLayouts& layouts) {
  const auto is_letter = [&](const Queue& queue) {
    return queue.count == 1 && queue.reach != Queue::kFar &&
           !Courier::Borrows(layouts, queue.reach, bundle.messages[queue.first].size_bytes);
  };
  return bundle.queues.size() <= std::min(MailArguments::kMaxLetters, layouts.slots.lanes) &&
         std::ranges::all_of(bundle.queues, is_letter);
}

void WriteLetters(const Bundle& bundle, std::span<const Port> mail_ports,
                  MailArguments::Letter* letters) {
  for (const Queue& queue : bundle.queues) {
    const Message& message = bundle.messages[queue.first];
    *letters++ =
        queue.reach == Queue::kSelf
            ? MailArguments::Letter{queue, {}, message, bundle.messages[queue.first + 1].data}
            : MailArguments::Letter{queue, mail_ports[queue.link], message, nullptr};
  }
}

}  // namespace rccl
