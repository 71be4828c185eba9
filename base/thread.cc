#include "base/thread.h"

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <new>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace rccl {
namespace {

struct Launch {
  const char* name;
  absl::AnyInvocable<void()> body;
};

void* Run(void* argument) {
  const std::unique_ptr<Launch> launch(static_cast<Launch*>(argument));
  pthread_setname_np(pthread_self(), launch->name);
  try {
    launch->body();
  } catch (const std::bad_alloc&) {
    // Others wait for this thread, and what it guards may be half changed. The log needs memory.
    fprintf(stderr, "RCCL ERROR thread %s found no memory: ending the process\n", launch->name);
    std::abort();
  }
  return nullptr;
}

}  // namespace

absl::StatusOr<Thread> Thread::Start(const char* name, absl::AnyInvocable<void()> body) {
  auto* launch = new Launch{name, std::move(body)};
  // The thread inherits the mask, so no signal can reach it before it runs.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t handle{};
  const int error = pthread_create(&handle, nullptr, Run, launch);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error != 0) {
    delete launch;
    const std::string what = absl::StrCat("starting thread ", name);
    if (error != EAGAIN) return SystemError(error, what);
    return absl::ResourceExhaustedError(
        absl::StrCat(what, ": no memory for its stack, or no more threads are allowed"));
  }
  Thread thread;
  thread.handle_ = handle;
  return thread;
}

void Thread::Join() {
  if (handle_) pthread_join(*handle_, nullptr);
  handle_.reset();
}

void Thread::Detach() {
  if (handle_) pthread_detach(*handle_);
  handle_.reset();
}

}  // namespace rccl
