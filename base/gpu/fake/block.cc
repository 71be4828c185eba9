// Built without sanitizers. To ThreadSanitizer a block is one thread; AddressSanitizer is told of
// each change of stack.
#include "base/gpu/fake/block.h"

#include <link.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cinttypes>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <memory>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier): the sanitizer's and the linker's names.
extern "C" {
__attribute__((weak)) void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom,
                                                          size_t size);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void* fake_stack, const void** bottom,
                                                           size_t* size);
// The initial image of all DEVICE_SHARED variables.
__attribute__((weak)) extern const char __start_rccl_device_shared[];
__attribute__((weak)) extern const char __stop_rccl_device_shared[];
}
// NOLINTEND(bugprone-reserved-identifier)

namespace rccl::gpu::fake {

constinit thread_local BlockState block_state;

namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kStackBytes = 256 << 10;
// Linux 6.13's guard pages, which unlike mprotect do not use up the process's count of mappings.
constexpr int kMadviseGuardInstall = 102;
constexpr int kSavedRegisters = 6;

// Saves the caller's registers on its stack and that stack in `*from`, and resumes `to`.
__attribute__((naked, noinline)) void SwitchStack(void** /*from*/, void* /*to*/) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
      "mov %rsp, (%rdi); mov %rsi, %rsp\n"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

// A memset that no sanitizer intercepts.
void Scribble(void* to, size_t size_bytes, uint8_t value) {
  asm volatile("rep stosb" : "+D"(to), "+c"(size_bytes) : "a"(value) : "memory");
}

// The calling thread's copy of the DEVICE_SHARED variables, or null if there are none.
char* FindSharedVariables() {
  char* found = nullptr;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* result) {
        for (int i = 0; i < object->dlpi_phnum; ++i) {
          const ElfW(Phdr) & segment = object->dlpi_phdr[i];
          const uintptr_t offset = reinterpret_cast<uintptr_t>(__start_rccl_device_shared) -
                                   (object->dlpi_addr + segment.p_vaddr);
          if (segment.p_type != PT_TLS || offset >= segment.p_filesz) continue;
          *static_cast<char**>(result) = static_cast<char*>(object->dlpi_tls_data) + offset;
          return 1;
        }
        return 0;
      },
      static_cast<void*>(&found));
  return found;
}

// Gives the core away, for longer as the wait grows, so that sleeping adds only a fraction to it.
class Backoff {
 public:
  void Reset() { rounds_ = 0; }

  void Wait() {
    if (rounds_ < kYields) {
      ++rounds_;
      slept_ns_ = 0;
      sched_yield();
      return;
    }
    const timespec time{.tv_sec = 0, .tv_nsec = std::clamp(slept_ns_ / 3, kShortestNs, kLongestNs)};
    nanosleep(&time, nullptr);
    slept_ns_ += time.tv_nsec + kTimerSlackNs;
  }

 private:
  static constexpr int kYields = 8;
  static constexpr int64_t kShortestNs = 10'000;
  static constexpr int64_t kLongestNs = 4'000'000;
  static constexpr int64_t kTimerSlackNs = 50'000;

  int rounds_ = 0;
  int64_t slept_ns_ = 0;
};

// Threads run in rounds, each until it pauses, reaches a barrier or returns. Those that paused
// make the next round; when there are none, those at the barrier do.
class Scheduler {
 public:
  Scheduler() : shared_variables_(FindSharedVariables()) {}
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() {
    if (stacks_ != nullptr) munmap(stacks_, stack_count_ * kStackBytes);
  }

  void Run(const Grid& grid, uint64_t seed) {
    grid_ = &grid;
    random_ = seed;
    ReserveStacks(grid.threads);
    if (shared_variables_ != nullptr) {
      Scribble(shared_variables_, __stop_rccl_device_shared - __start_rccl_device_shared,
               0x81 | Random(256));
    }
    for (uint32_t i = 0; i < grid.threads; ++i) {
      fibers_[i].stack_pointer = nullptr;
      at_barrier_->Add(i);
    }
    stacks_used_ = 0;
    backoff_.Reset();
    Switch(home_, *Next());
  }

  void WaitAtBarrier() { Suspend(*at_barrier_); }
  void Pause() { Suspend(*paused_); }

  void WaitForWave() {
    const uint32_t self = block_state.thread_index;
    const uint32_t first = self - self % grid_->wave_size;
    if (++waves_[first].waiting < grid_->wave_size) {
      ++in_waves_;
      return Yield();
    }
    waves_[first] = {.waiting = 0, .turn = waves_[first].turn ^ 1};
    in_waves_ -= grid_->wave_size - 1;
    for (uint32_t thread = first; thread < first + grid_->wave_size; ++thread) {
      if (thread != self) round_->Add(thread);
    }
  }

  LaneValue PassAlongWave(LaneValue value) {
    const uint32_t lane = block_state.thread_index % grid_->wave_size;
    const uint32_t first = block_state.thread_index - lane;
    // Two places, since a thread may pass its next value before this one has been taken.
    LaneValue* values = passed_[waves_[first].turn] + first;
    values[lane] = value;
    WaitForWave();
    return values[(lane + grid_->wave_size - 1) % grid_->wave_size];
  }

  const Grid& grid() const { return *grid_; }

 private:
  struct Fiber {
    void* stack_pointer = nullptr;  // Null until it starts.
    const void* stack = nullptr;
    size_t stack_bytes = 0;
  };

  struct Wave {
    uint32_t waiting = 0;
    uint32_t turn = 0;
  };

  struct List {
    void Add(uint32_t thread) { threads[size++] = thread; }

    uint32_t size = 0;
    uint16_t threads[kMaxBlockThreads] = {};
  };

  uint32_t Random(uint32_t bound) {
    random_ = random_ * 6364136223846793005U + 1442695040888963407U;
    return (random_ >> 32) * bound >> 32;
  }

  void ReserveStacks(size_t count) {
    if (count <= stack_count_) return;
    if (stacks_ != nullptr) munmap(stacks_, stack_count_ * kStackBytes);
    void* stacks = mmap(nullptr, count * kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stacks == MAP_FAILED) Fault("no memory for the stacks of %zu threads", count);
    stacks_ = static_cast<char*>(stacks);
    stack_count_ = count;
    madvise(stacks_, count * kStackBytes, MADV_NOHUGEPAGE);
    for (size_t i = 0; i < count; ++i) {
      if (madvise(stacks_ + i * kStackBytes, kPageBytes, kMadviseGuardInstall) != 0) break;
    }
  }

  // Chooses the thread to run. Null once all have returned.
  Fiber* Next() {
    if (round_->size == 0) {
      if (paused_->size != 0) {
        if (std::exchange(block_state.stored, false)) backoff_.Reset();
        backoff_.Wait();
        std::swap(round_, paused_);
      } else if (in_waves_ != 0) {
        Fault("in kernel %s, a part of a wave waits for the rest", grid_->kernel->name());
      } else if (at_barrier_->size != 0) {
        std::swap(round_, at_barrier_);
      } else {
        return nullptr;
      }
    }
    uint16_t& chosen = round_->threads[Random(round_->size)];
    block_state.thread_index = chosen;
    chosen = round_->threads[--round_->size];
    return &fibers_[block_state.thread_index];
  }

  void Suspend(List& list) {
    list.Add(block_state.thread_index);
    Yield();
  }

  void Yield() {
    Fiber& self = fibers_[block_state.thread_index];
    if (Fiber* next = Next(); next != &self) Switch(self, *next);
  }

  void Prepare(Fiber& fiber) {
    char* stack = stacks_ + stacks_used_ * kStackBytes;
    // Staggered, or all stacks' tops would compete for the same few lines of the cache.
    auto** top = reinterpret_cast<void**>(stack + kStackBytes - stacks_used_ % 32 * 64);
    ++stacks_used_;
    top[-1] = nullptr;  // Main's return address.
    top[-2] = reinterpret_cast<void*>(&Main);
    top[-3] = nullptr;  // The frame pointer.
    fiber = {static_cast<void*>(top - 2 - kSavedRegisters), stack, kStackBytes};
  }

  // All fibers share the thread's stack for use-after-return checks: one each would take gigabytes.
  void Switch(Fiber& from, Fiber& to) {
    if (to.stack_pointer == nullptr) Prepare(to);
    if (__sanitizer_start_switch_fiber != nullptr) {
      left_ = &from;
      __sanitizer_start_switch_fiber(&fake_stack_, to.stack, to.stack_bytes);
    }
    SwitchStack(&from.stack_pointer, to.stack_pointer);
    FinishSwitch();
  }

  void FinishSwitch() {
    if (__sanitizer_finish_switch_fiber == nullptr) return;
    __sanitizer_finish_switch_fiber(fake_stack_, &left_->stack, &left_->stack_bytes);
  }

  static void Main();

  const Grid* grid_ = nullptr;
  uint64_t random_ = 0;
  Backoff backoff_;
  char* const shared_variables_;

  char* stacks_ = nullptr;
  size_t stack_count_ = 0;
  size_t stacks_used_ = 0;
  void* fake_stack_ = nullptr;
  Fiber* left_ = nullptr;

  List* round_ = &lists_[0];
  List* paused_ = &lists_[1];
  List* at_barrier_ = &lists_[2];
  List lists_[3];
  Wave waves_[kMaxBlockThreads];  // By their first threads.
  uint32_t in_waves_ = 0;         // Threads that wait for their waves.
  LaneValue passed_[2][kMaxBlockThreads] = {};
  Fiber home_;  // The OS thread's own stack.
  Fiber fibers_[kMaxBlockThreads];
};

constinit thread_local Scheduler* scheduler __attribute__((tls_model("initial-exec"))) = nullptr;

void Scheduler::Main() {
  Scheduler& self = *scheduler;
  self.FinishSwitch();
  while (true) {
    self.grid_->kernel->body()(self.grid_->argument);
    Fiber& finished = self.fibers_[block_state.thread_index];
    Fiber* next = self.Next();
    if (next == nullptr || next->stack_pointer != nullptr) {
      self.Switch(finished, next == nullptr ? self.home_ : *next);
      Fault("a thread ran after it had returned");
    }
    *next = finished;  // A thread that has not started takes this stack over.
  }
}

}  // namespace

void RunBlock(const Grid& grid, uint32_t block_index, uint64_t seed) {
  thread_local const auto owner = std::make_unique<Scheduler>();
  scheduler = owner.get();
  block_state.block_index = block_index;
  block_state.block_size = grid.threads;
  block_state.block_count = grid.blocks;
  block_state.wave_size = grid.wave_size;
  Scribble(block_state.windows, sizeof(block_state.windows), 0);
  scheduler->Run(grid, (seed * kMaxBlockThreads + block_index) * 0x9e3779b97f4a7c15U);
}

void WaitAtBarrier() { scheduler->WaitAtBarrier(); }

void WaitForWave() { scheduler->WaitForWave(); }

LaneValue PassAlongWave(LaneValue value) { return scheduler->PassAlongWave(value); }

void PauseThread() { scheduler->Pause(); }

void FindWindow(uintptr_t address, size_t size_bytes, Window& window) {
  const Grid& grid = scheduler->grid();
  const char* why = "is misaligned";
  if (address % size_bytes == 0) {
    window = grid.rules->WindowAt(grid.device, address, size_bytes, why);
    if (window.end != 0) return;
  }
  Fault("kernel %s on device %d, block %u, thread %u, touched %zu bytes at %#" PRIxPTR ", which %s",
        grid.kernel->name(), grid.device, block_state.block_index, block_state.thread_index,
        size_bytes, address, why);
}

void FaultOnCachedFlag(uintptr_t address) {
  const Grid& grid = scheduler->grid();
  Fault("kernel %s on device %d stored a flag at %#" PRIxPTR ", in another device's cached memory",
        grid.kernel->name(), grid.device, address);
}

void Fault(const char* format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof(message), format, arguments);
  va_end(arguments);
  fprintf(stderr, "fake GPU: %s\n", message);
  abort();
}

}  // namespace rccl::gpu::fake
