// Frames to and from the bytes of one socket.
#pragma once

#include <cstddef>
#include <list>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "transport/control/descriptor_pool.h"
#include "transport/control/frame.h"
#include "transport/socket/socket.h"

namespace rccl {

// Neither class blocks or is thread-safe.
class FrameWriter {
 public:
  void Queue(Frame frame);
  bool empty() const { return queue_.empty(); }
  // Writes as much as fits. TCP carries a frame without its descriptor. After kResourceExhausted
  // the caller may try again.
  absl::Status Write(Socket& socket);

 private:
  std::list<Frame> queue_;
  size_t written_bytes_ = 0;  // Of the first frame, header included.
};

class FrameReader {
 public:
  // Appends frames that have come, also when it then fails; it may leave some for the next call.
  // Memory grows with what arrives, not with what a header claims.
  absl::Status Read(Socket& socket, DescriptorPool& pool, std::vector<Frame>& frames);
  uint64_t bytes_read() const { return bytes_read_; }

 private:
  absl::Status Parse(std::vector<Frame>& frames);

  uint64_t bytes_read_ = 0;
  std::string input_;
  std::vector<SharedFd> descriptors_;  // Of frames that are not yet whole.
};

}  // namespace rccl
