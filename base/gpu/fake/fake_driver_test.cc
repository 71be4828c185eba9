// What the fake does beyond Driver's contract: the faults, waits and refusals that catch our bugs.
#include "base/gpu/fake/fake_driver.h"

#include <sys/resource.h>
#include <unistd.h>

#include <ctime>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "base/gpu/fake/test_rig.h"
#include "gtest/gtest.h"

namespace rccl::gpu::fake {
namespace {

using Words = std::vector<uint64_t>;

constexpr size_t kGranule = 2 << 20;

testing::AssertionResult Refused(const absl::Status& status, std::string_view text) {
  if (status.code() == absl::StatusCode::kAborted &&
      status.message().find(text) != std::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << status;
}

// A fake with device 0 current.
struct Machine {
  explicit Machine(FakeOptions options = {})
      : driver(MakeFakeDriver(std::move(options))), rig(*driver, 0) {}

  void Touch(void* address, Access access, int blocks = 1) {
    Must(rig.Launch("TestTouch", blocks, 1, TouchArgument{address, access}));
    Must(driver->Synchronize(rig.stream()));
  }

  char* Allocate(size_t size_bytes) { return static_cast<char*>(rig.Allocate(size_bytes)); }

  std::unique_ptr<Driver> driver;
  Rig rig;
};

// The fake is made in the child, so this process has no threads when it forks.
void ExpectDeath(const char* message, void (*deed)(Machine&)) {
  EXPECT_DEATH(
      {
        Machine machine;
        deed(machine);
        _exit(0);
      },
      message);
}

TEST(FakeDeathTest, KernelFaultsOnMemoryThatItsDeviceCannotReach) {
  ExpectDeath("TestTouch on device 0, block 0, thread 0, touched 8 bytes .* neither mapped",
              [](Machine& m) { m.Touch(&m, Access::kLoad8); });
  ExpectDeath("not the one that RegisterHost returned",
              [](Machine& m) { m.Touch(m.rig.host_words(), Access::kStore8); });
  ExpectDeath("neither mapped", [](Machine& m) {
    void* freed = Must(m.driver->Allocate(64, Coherence::kPrivate));
    m.Touch(freed, Access::kStore16);
    Must(m.driver->Free(freed));
    m.Touch(freed, Access::kStore16);
  });
  ExpectDeath("has not been given access", [](Machine& m) {
    Rig peer(*m.driver, 1);
    void* memory = peer.Allocate(64);
    Must(m.driver->EnablePeerAccess(m.rig.context()));  // The wrong way round.
    Must(m.driver->SwapContext(m.rig.context()));
    m.Touch(memory, Access::kLoad16);
  });
  ExpectDeath("has not been given access", [](Machine& m) {
    Rig peer(*m.driver, 1);
    void* memory =
        peer.Map(Must(m.driver->CreatePhysical(0, kGranule, Coherence::kPrivate)), kGranule);
    Must(m.driver->SwapContext(m.rig.context()));
    m.Touch(memory, Access::kLoadPair);
  });
}

TEST(FakeDeathTest, KernelFaultsWhenMisalignedOrOutOfBounds) {
  ExpectDeath("misaligned", [](Machine& m) { m.Touch(m.Allocate(64) + 8, Access::kLoad16); });
  ExpectDeath("misaligned", [](Machine& m) { m.Touch(m.Allocate(64) + 8, Access::kLoadPair); });
  ExpectDeath("runs past", [](Machine& m) { m.Touch(m.Allocate(31) + 16, Access::kStore16); });
  ExpectDeath("", [](Machine& m) { m.Touch(m.Allocate(256) + 256, Access::kPlain); });
#if __has_feature(address_sanitizer)
  ExpectDeath("use-after-poison", [](Machine& m) { m.Touch(m.Allocate(8) + 8, Access::kPlain); });
#endif
}

#if __has_feature(thread_sanitizer)
// The sanitizer reports a race and carries on; it is the exit status that tells.
void ExpectRace(void (*deed)(Machine&)) {
  EXPECT_EXIT(
      {
        Machine machine;
        deed(machine);
        _exit(0);
      },
      testing::ExitedWithCode(66), "data race");
}

TEST(FakeDeathTest, RacesBetweenBlocksAndBetweenDevicesAreSeen) {
  ExpectRace([](Machine& m) { m.Touch(m.Allocate(16), Access::kStore16, 2); });
  ExpectRace([](Machine& m) {
    Physical physical = Must(m.driver->CreatePhysical(0, kGranule, Coherence::kPrivate));
    void* own = m.rig.Map(physical, kGranule);
    Rig peer(*m.driver, 1);
    Must(peer.Launch("TestTouch", 1, 1,
                     TouchArgument{peer.Map(physical, kGranule), Access::kStore16}));
    LetWorkRun();
    Must(m.driver->SwapContext(m.rig.context()));
    m.Touch(own, Access::kStore16);
  });
}
#endif

TEST(FakeDeathTest, WordStepsFaultOutsideRegisteredHostMemory) {
  static constexpr auto kWrite = [](Machine& m, void* word) {
    const WordStep step = {WordStep::kWrite, static_cast<uint64_t*>(word), 1};
    Must(m.driver->RunWordSteps({&step, 1}, m.rig.stream()));
  };
  constexpr const char* kMessage = "not an aligned word of registered host memory";
  ExpectDeath(kMessage, [](Machine& m) { kWrite(m, &m); });
  ExpectDeath(kMessage, [](Machine& m) { kWrite(m, m.Allocate(8)); });
  ExpectDeath(kMessage, [](Machine& m) { kWrite(m, m.rig.host_words()); });
  ExpectDeath(kMessage,
              [](Machine& m) { kWrite(m, reinterpret_cast<char*>(m.rig.device_words()) + 4); });
}

TEST(FakeDeathTest, ImpossibleOptionsAbort) {
  EXPECT_DEATH(MakeFakeDriver({.device_count = kMaxDevices + 1}), "cannot be 65 cuda devices");
  EXPECT_DEATH(MakeFakeDriver({.device_count = 3, .visible_devices = {3}}), "show device 3 of 3");
  EXPECT_DEATH(MakeFakeDriver({.visible_devices = {1, 1}}), "twice");
}

TEST(FakeTest, IdentityAndMemoryFollowTheDeviceNotItsOrdinal) {
  const std::unique_ptr<Driver> whole = MakeFakeDriver({.peer_access = false});
  Machine part({.peer_access = false, .visible_devices = {2, 0}});
  EXPECT_EQ(Must(part.driver->DeviceCount()), 2);
  const DeviceProperties first = Must(part.driver->Properties(0));
  EXPECT_EQ(first.uuid, Must(whole->Properties(2)).uuid);
  EXPECT_EQ(first.pci_bus_id, Must(whole->Properties(2)).pci_bus_id);
  EXPECT_EQ(Must(part.driver->Properties(1)).uuid, Must(whole->Properties(0)).uuid);

  const UniqueFd fd =
      Must(whole->ExportPhysical(Must(whole->CreatePhysical(2, kGranule, Coherence::kPrivate))));
  void* mapped = part.rig.Map(Must(part.driver->ImportPhysical(fd.get())), kGranule);
  part.Touch(mapped, Access::kStore16);
  EXPECT_TRUE(Refused(part.driver->AllowAccess(mapped, kGranule, 1), "no peer access"));
}

TEST(FakeTest, NamingAnInvisibleDeviceLeavesAPendingError) {
  Machine m({.device_count = 3, .visible_devices = {2}});
  EXPECT_EQ(TakePendingError(*m.driver), absl::OkStatus());
  EXPECT_FALSE(m.driver->CanAccessPeer(0, 1).ok());
  Must(m.driver->Properties(0));
  EXPECT_TRUE(Refused(TakePendingError(*m.driver), "no device 1"));
  EXPECT_EQ(TakePendingError(*m.driver), absl::OkStatus());
}

TEST(FakeTest, MemoryCallsWaitForQueuedKernelsOfTheirDeviceOnly) {
  Machine m;
  Driver& driver = *m.driver;
  Rig other(driver, 1);
  other.Append(other.stream(), 1, 0);
  Must(driver.SwapContext(m.rig.context()));

  void* memory = Must(driver.Allocate(64, Coherence::kPrivate));
  void* address = Must(driver.ReserveAddresses(kGranule));
  Physical physical = Must(driver.CreatePhysical(0, kGranule, Coherence::kPrivate));
  Module module = nullptr;
  uint64_t word = 0;
  const std::function<void()> calls[] = {
      [&] { Must(driver.Free(memory)); },
      [&] { Must(driver.Map(address, kGranule, physical)); },
      [&] { Must(driver.Unmap(address, kGranule)); },
      [&] { EXPECT_FALSE(driver.OpenIpc({}).ok()); },
      [&] { EXPECT_FALSE(driver.CloseIpc(address).ok()); },
      [&] { Must(driver.RegisterHost(&word, sizeof(word))); },
      [&] { Must(driver.UnregisterHost(&word)); },
      [&] { module = Must(driver.LoadModule({})); },
      [&] { Must(driver.UnloadModule(module)); },
  };
  uint64_t expected = 0;
  for (const std::function<void()>& call : calls) {
    m.rig.Shut(0);
    m.rig.Append(m.rig.stream(), 1, 0);
    m.rig.Append(m.rig.stream(), 2);
    std::thread opener([&] {
      LetWorkRun();
      m.rig.Open(0);
    });
    call();
    expected = expected * 100 + 12;
    EXPECT_EQ(m.rig.number(), expected);
    opener.join();
  }
  EXPECT_EQ(other.number(), 0U);
}

TEST(FakeTest, NewMemoryIsGarbage) {
  Machine m;
  char* memory = m.Allocate(size_t{8} << 30);
  EXPECT_NE(m.rig.Read(memory, 1), Words{0});
  EXPECT_NE(m.rig.Read(memory + (size_t{8} << 30) - 8, 1), Words{0});
  // The kernel clears its shared word, and the second launch gets the same pooled thread.
  for (int launch = 0; launch < 2; ++launch) {
    Must(m.driver->Fill(memory, 0, 8, m.rig.stream()));
    m.Touch(memory, Access::kSharedTo);
    EXPECT_NE(m.rig.Read(memory, 1), Words{0});
  }
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  EXPECT_LT(usage.ru_maxrss, 4 << 20) << "KiB: untouched memory must cost nothing.";
}

TEST(FakeTest, MissingBarrierShowsAndTheSeedDecidesHow) {
  const auto mirror = [](uint64_t seed, bool barriers) {
    Machine m({.seed = seed});
    auto* results = static_cast<uint64_t*>(m.rig.Allocate(1024));
    Must(m.rig.Launch("TestMirror", 1, 64, MirrorArgument{results, barriers}));
    return m.rig.Read(results, 64);
  };
  EXPECT_EQ(mirror(1, true), mirror(2, true));
  EXPECT_NE(mirror(1, false), mirror(1, true));
  EXPECT_NE(mirror(1, false), mirror(2, false));
  EXPECT_EQ(mirror(1, false), mirror(1, false));
}

TEST(FakeTest, WaitingKernelGivesItsCoreAway) {
  Machine m;
  m.rig.Append(m.rig.stream(), 1, 0);
  LetWorkRun();
  const std::clock_t before = std::clock();
  absl::SleepFor(absl::Milliseconds(200));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 20);
}

TEST(FakeTest, SixtyFourDevicesPassATokenAgainstTheOrderOfLaunch) {
  const std::unique_ptr<Driver> driver = MakeFakeDriver({.device_count = kMaxDevices});
  std::vector<std::unique_ptr<Rig>> rigs(kMaxDevices);
  for (int device = 0; device < kMaxDevices; ++device) {
    rigs[device] = std::make_unique<Rig>(*driver, device);
    void* next_gate = device == 0 ? nullptr : rigs[device - 1]->device_words();
    rigs[device]->Append(rigs[device]->stream(), 1, 0, next_gate);
  }
  EXPECT_EQ(rigs[0]->number(), 0U);
  rigs.back()->Open(0);
  Must(driver->Synchronize(rigs[0]->stream()));
  EXPECT_EQ(rigs[0]->number(), 1U);
}

TEST(FakeTest, BranchesOfAGraphOverlap) {
  Machine m;
  Stream side = m.rig.NewStream();
  Event event = m.rig.NewEvent();
  Must(m.driver->BeginCapture(m.rig.stream()));
  Must(m.driver->Record(event, m.rig.stream()));
  Must(m.driver->WaitEvent(side, event));
  // Each branch opens the gate that the other waits at.
  m.rig.Append(m.rig.stream(), 1, Rig::kNoGate, m.rig.device_words());
  m.rig.Append(side, 1, 0, m.rig.device_words() + 1);
  m.rig.Append(m.rig.stream(), 1, 1, m.rig.device_words() + 2);
  m.rig.Append(side, 5, 2);
  Must(m.driver->Record(event, side));
  Must(m.driver->WaitEvent(m.rig.stream(), event));
  Must(m.driver->LaunchGraph(m.rig.Instantiate(), m.rig.stream()));
  Must(m.driver->Synchronize(m.rig.stream()));
  EXPECT_EQ(m.rig.number(), 5U);
}

TEST(FakeTest, MisusedCapturesAreRefused) {
  Machine m;
  Driver& driver = *m.driver;
  Stream stream = m.rig.stream();
  Event outside = m.rig.NewEvent();
  Event inside = m.rig.NewEvent();
  Must(driver.Record(outside, stream));
  const std::function<void()> spoilers[] = {
      [&] { EXPECT_TRUE(Refused(driver.Synchronize(stream), "capturing")); },
      [&] { EXPECT_TRUE(Refused(driver.WaitEvent(stream, outside), "outside the capture")); },
      [&] { EXPECT_TRUE(Refused(driver.EventDone(inside).status(), "recorded in a capture")); },
      [&] { EXPECT_FALSE(driver.StreamId(stream).has_value()); },
  };
  const int mode = Must(driver.RelaxCaptureMode());
  for (const std::function<void()>& spoil : spoilers) {
    Must(driver.BeginCapture(stream));
    Must(driver.Record(inside, stream));
    spoil();
    EXPECT_TRUE(Refused(driver.EndCapture(stream).status(), "spoiled"));
  }
  Must(driver.RestoreCaptureMode(mode));
  EXPECT_TRUE(Refused(driver.WaitEvent(stream, inside), "has ended"));
  EXPECT_TRUE(Refused(driver.BeginCapture(nullptr), "null stream"));

  Must(driver.BeginCapture(stream));
  Graph graph = Must(driver.CaptureOf(stream)).value_or(Capture{}).graph;
  GraphNode first = Must(driver.AddEventWaitNode(graph, outside));
  GraphNode second = Must(driver.AddEventRecordNode(graph, outside));
  EXPECT_TRUE(Refused(driver.RemoveEdge(graph, first, second), "no such edge"));
  Must(driver.AddEdge(graph, first, second));
  EXPECT_TRUE(Refused(driver.AddEdge(graph, first, second), "exists"));
  Must(driver.AddEdge(graph, second, first));
  EXPECT_EQ(Must(driver.EndCapture(stream)), graph);
  EXPECT_TRUE(Refused(driver.Instantiate(graph).status(), "cycle"));
}

TEST(FakeTest, WrongContextsAndArgumentsAreRefused) {
  Machine m;
  const TouchArgument argument = {m.rig.device_words(), Access::kLoad8};
  EXPECT_TRUE(Refused(m.rig.Launch("TestTouch", 1, 1, uint64_t{0}), "takes 16 bytes and got 8"));
  EXPECT_TRUE(Refused(m.driver->Fill(m.Allocate(8), 0, 9, nullptr), "not all accessible"));
  EXPECT_TRUE(Refused(m.driver->Free(m.Allocate(8) + 1), "not returned by Allocate"));
  Rig other(*m.driver, 1);
  EXPECT_TRUE(Refused(m.rig.Launch("TestTouch", 1, 1, argument), "device 1 is current"));
  EXPECT_TRUE(Refused(m.driver->Record(other.NewEvent(), m.rig.stream()), "another device's"));
  Must(m.driver->SwapContext(nullptr));
  EXPECT_TRUE(Refused(m.driver->CreateStream().status(), "no current context"));
}

TEST(FakeTest, SourceOfAQueuedCopyMayBeReused) {
  Machine m;
  char* memory = m.Allocate(8);
  uint64_t source = 1;
  m.rig.Append(m.rig.stream(), 1, 0);
  Must(m.driver->Copy(memory, &source, 8, m.rig.stream()));
  source = 2;
  m.rig.Open(0);
  EXPECT_EQ(m.rig.Read(memory, 1), Words{source - 1});
}

TEST(FakeTest, CountsKernelsThatAreLaunchedOrReplayed) {
  Machine m;
  Stream stream = m.rig.stream();
  const WordStep step = {WordStep::kWrite, m.rig.device_words(), 1};
  char* memory = m.Allocate(16);
  const auto enqueue = [&] {
    m.rig.Append(stream, 1);
    Must(m.driver->RunWordSteps({&step, 1}, stream));
    Must(m.driver->Copy(memory, memory + 8, 8, stream));
  };
  enqueue();
  EXPECT_EQ(LaunchCount(*m.driver), 1U);
  Must(m.driver->BeginCapture(stream));
  enqueue();
  enqueue();
  GraphExec exec = m.rig.Instantiate();
  EXPECT_EQ(LaunchCount(*m.driver), 1U);
  Must(m.driver->LaunchGraph(exec, stream));
  EXPECT_EQ(LaunchCount(*m.driver), 3U);
}

TEST(FakeTest, OnlyCudaCapturesWordSteps) {
  Machine m({.backend = Backend::kHip});
  const WordStep step = {WordStep::kWrite, m.rig.device_words(), 1};
  Must(m.driver->BeginCapture(m.rig.stream()));
  EXPECT_TRUE(Refused(m.driver->RunWordSteps({&step, 1}, m.rig.stream()), "capturing"));
  m.rig.Instantiate();
}

TEST(FakeTest, FeaturesCanBeWithheld) {
  {
    Machine m({.virtual_memory = false, .ipc = false, .memory_bytes = 1 << 20});
    EXPECT_FALSE(Must(m.driver->Properties(0)).virtual_memory);
    EXPECT_FALSE(m.driver->CreatePhysical(0, kGranule, Coherence::kPrivate).ok());
    EXPECT_TRUE(Refused(m.driver->ExportIpc(m.Allocate(1 << 20)).status(), "not supported"));
    EXPECT_EQ(Must(m.driver->FreeBytes()), 0U);
    EXPECT_EQ(m.driver->Allocate(1, Coherence::kPrivate).status().code(),
              absl::StatusCode::kResourceExhausted);
  }
  Machine m({.peer_access = false});
  void* mapped =
      m.rig.Map(Must(m.driver->CreatePhysical(0, kGranule, Coherence::kPrivate)), kGranule);
  Rig other(*m.driver, 1);
  EXPECT_FALSE(Must(m.driver->CanAccessPeer(1, 0)));
  EXPECT_TRUE(Refused(m.driver->EnablePeerAccess(m.rig.context()), "no peer access"));
  EXPECT_TRUE(Refused(m.driver->AllowAccess(mapped, kGranule, 1), "no peer access"));
}

}  // namespace
}  // namespace rccl::gpu::fake
