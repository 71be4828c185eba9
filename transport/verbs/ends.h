// The two ends of a verbs connection.
#pragma once

#include <memory>

#include "transport/verbs/connection.h"

namespace rccl::verbs {

std::unique_ptr<KeptEnd> MakeSender(Socket line, ConnectionOptions options);
std::unique_ptr<KeptEnd> MakeReceiver(Socket line, ConnectionOptions options);

}  // namespace rccl::verbs
