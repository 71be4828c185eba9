// Messages over connected TCP sockets. The first carries each message's 64-bit length and its first
// stripe; a long message has further stripes, on the next sockets.
#pragma once

#include <memory>
#include <vector>

#include "transport/net/net.h"
#include "transport/socket/socket.h"

namespace rccl {

// Both ends have the sockets in the same order. The kernel copies straight from and to the callers'
// buffers.
std::unique_ptr<NetSender> MakeTcpSender(std::vector<Socket> sockets);
std::unique_ptr<NetReceiver> MakeTcpReceiver(std::vector<Socket> sockets);

}  // namespace rccl
