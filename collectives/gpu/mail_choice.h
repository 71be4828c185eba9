// Which bundles the mail's own kernel serves.
#pragma once

#include <span>

#include "collectives/gpu/kernel_arguments.h"
#include "collectives/messages/bundle.h"

namespace rccl {

bool AreLetters(const Bundle& bundle, const MailLayouts& layouts);

// One for each queue of a bundle whose messages AreLetters.
void WriteLetters(const Bundle& bundle, std::span<const Port> mail_ports,
                  MailArguments::Letter* letters);

}  // namespace rccl
