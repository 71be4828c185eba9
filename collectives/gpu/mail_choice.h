// Which bundles the mail's own kernel serves.
#pragma once

#include <span>

#include "collectives/gpu/kernel_arguments.h"
#include "collectives/messages/bundle.h"

namespace rccl {

// Fills a letter of `mail` for each of the bundle's queues, given its layouts. Returns false if
// they are not all letters, or are more than a kernel may have blocks.
bool ChooseMail(const Bundle& bundle, std::span<const Port> mail_ports, MailArguments& mail);

}  // namespace rccl
