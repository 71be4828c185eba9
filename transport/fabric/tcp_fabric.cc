// A connection's last socket is its line, on which adverts go back. The others carry the messages,
// each after its buffer's index in a message of one byte, unless its group has no other buffer.
#include "transport/fabric/tcp_fabric.h"

#include <algorithm>
#include <array>
#include <deque>
#include <utility>
#include <vector>

#include "base/status.h"
#include "transport/fabric/kept_end.h"
#include "transport/fabric/listed_fabric.h"
#include "transport/net/tcp.h"
#include "transport/net/tcp_stream.h"

namespace rccl {
namespace {

constexpr uint32_t kHandleKind = 0x66706374;
constexpr uint32_t kAdvertNote = 1;
constexpr int kAssumedMbitPerSecond = 10'000;
// How soon the keeper moves what an owner has posted and then left alone.
constexpr absl::Duration kNeglect = absl::Milliseconds(5);

class TcpEnd : public KeptEnd {
 protected:
  using KeptEnd::KeptEnd;

  absl::StatusOr<std::shared_ptr<void>> Pin(const FabricMemory& memory) final {
    if (memory.on_gpu) return absl::InvalidArgumentError("TCP cannot reach a GPU's memory");
    return nullptr;
  }

  // Gives the peer's own cause, if it has told one.
  absl::Status Explain(const absl::Status& status) {
    if (status.ok()) return status;
    absl::StatusOr<std::optional<Note>> note;
    while ((note = line_.Receive()).ok() && note->has_value()) continue;
    return note.ok() ? status : note.status();
  }
};

class Sender final : public TcpEnd {
 public:
  Sender(Socket line, std::vector<Socket> sockets)
      : TcpEnd(/*sends=*/true, std::move(line)), stream_(MakeTcpSender(std::move(sockets))) {}
  ~Sender() override { Stop(); }

 private:
  struct Message {
    std::span<const std::byte> bytes;
    Request* request;  // Null for an index.
  };

  absl::StatusOr<bool> Begin(Request& request) override {
    const FabricBuffer& message = request.parts[0].buffer;
    std::optional<Credits::Credit> credit;
    for (;;) {
      ASSIGN_OR_RETURN(credit, credits_.Take(message));
      if (credit) break;
      const absl::StatusOr<std::optional<Note>> note = line_.Receive();
      // The receiver may have had all that was sent before it left.
      if (!note.ok()) Advance().IgnoreError();
      RETURN_IF_ERROR(note.status());
      const std::optional<Note>& advert = *note;
      if (!advert) return false;
      RETURN_IF_ERROR(credits_.Add(advert->body));
    }
    static constexpr std::array<uint8_t, kMaxGroupBuffers> kIndices = {0, 1, 2, 3, 4, 5, 6, 7};
    if (!credit->alone) {
      messages_.push_back({std::as_bytes(std::span(kIndices).subspan(credit->index, 1)), nullptr});
    }
    messages_.push_back({message.bytes, &request});
    request.unfinished = 1;
    RETURN_IF_ERROR(Advance());
    if (!messages_.empty() && !std::exchange(tended_, true)) duty().RunBy(SteadyNow() + kNeglect);
    return true;
  }

  absl::Status Advance() override {
    looked_ = true;
    return Explain(Move());
  }

  absl::Status Move() {
    for (;; --posted_, messages_.pop_front()) {
      for (; posted_ < messages_.size(); ++posted_) {
        ASSIGN_OR_RETURN(const bool taken, stream_->Post(messages_[posted_].bytes));
        if (!taken) break;
      }
      if (posted_ == 0) return absl::OkStatus();
      ASSIGN_OR_RETURN(const bool done, stream_->Test());
      if (!done) return absl::OkStatus();
      if (Request* request = messages_.front().request) request->unfinished = 0;
    }
  }

  absl::StatusOr<absl::Time> Tend() override {
    const bool neglected = !std::exchange(looked_, false);
    if (neglected) RETURN_IF_ERROR(Explain(Move()));
    tended_ = !messages_.empty();
    if (!tended_) return absl::InfiniteFuture();
    return SteadyNow() + (neglected ? absl::Milliseconds(1) : kNeglect);
  }

  void Sever() override { stream_.reset(); }

  std::unique_ptr<NetSender> stream_;
  Credits credits_;
  std::deque<Message> messages_;
  size_t posted_ = 0;  // Of those.
  bool looked_ = false;
  bool tended_ = false;
};

class Receiver final : public TcpEnd {
 public:
  Receiver(Socket line, std::vector<Socket> sockets)
      : TcpEnd(/*sends=*/false, std::move(line)), stream_(MakeTcpReceiver(std::move(sockets))) {}
  ~Receiver() override { Stop(); }

 private:
  absl::StatusOr<bool> Begin(Request& request) override {
    if (groups_.size() == kMaxNetRequests) RETURN_IF_ERROR(Advance());
    if (groups_.size() == kMaxNetRequests) return false;
    request.unfinished = request.parts.size();
    groups_.push_back(&request);
    line_.Send(kAdvertNote, request.ToAdvert(advertised_++).bytes());
    return true;
  }

  absl::Status Advance() override {
    if (line_.has_unsent()) line_.Receive().IgnoreError();
    return Explain(Move());
  }

  absl::Status Move() {
    while (!groups_.empty()) {
      Request& group = *groups_.front();
      if (filling_ == nullptr && group.parts.size() == 1) filling_ = group.parts.data();
      if (!std::exchange(posted_, true)) {
        RETURN_IF_ERROR(
            stream_->Post(filling_ != nullptr ? filling_->buffer.bytes : std::span(&index_, 1))
                .status());
      }
      ASSIGN_OR_RETURN(const std::optional<size_t> size_bytes, stream_->Test());
      if (!size_bytes) break;
      posted_ = false;
      if (filling_ == nullptr) {
        const auto index = static_cast<size_t>(index_);
        if (index >= group.parts.size() || group.parts[index].done) return Nonsense("a bad index");
        filling_ = &group.parts[index];
        continue;
      }
      filling_->done_bytes = *size_bytes;
      std::exchange(filling_, nullptr)->done = true;
      if (--group.unfinished == 0) groups_.pop_front();
    }
    return absl::OkStatus();
  }

  absl::StatusOr<absl::Time> Tend() override { return absl::InfiniteFuture(); }
  void Sever() override { stream_.reset(); }

  std::unique_ptr<NetReceiver> stream_;
  std::deque<Request*> groups_;
  uint64_t advertised_ = 0;
  Part* filling_ = nullptr;  // Null while an index is due.
  std::byte index_{};
  bool posted_ = false;
};

template <typename End>
std::unique_ptr<KeptEnd> MakeEnd(std::vector<Socket> sockets) {
  Socket line = std::move(sockets.back());
  sockets.pop_back();
  return std::make_unique<End>(std::move(line), std::move(sockets));
}

class TcpFabric final : public ListedFabric {
 public:
  TcpFabric(const Settings& settings, std::vector<IpAddress> addresses,
            std::shared_ptr<Keeper> keeper)
      : ListedFabric({{.name = "tcp", .speed_mbit_s = kAssumedMbitPerSecond}},
                     settings.ib_merge_nics),
        addresses_(std::move(addresses)),
        sockets_(std::min<int64_t>(settings.sockets(), kMaxTcpSockets)),
        keeper_(std::move(keeper)) {}

  std::string name() const override { return "Socket"; }

  absl::StatusOr<std::unique_ptr<FabricOpening>> Listen(int nic, NetHandle& handle) override {
    RETURN_IF_ERROR(Nic(nic).status());
    ASSIGN_OR_RETURN(SocketSetListener listener,
                     SocketSetListener::Open(kHandleKind, addresses_, sockets_ + 1));
    handle = listener.handle();
    return MakeOpening(std::move(listener), keeper_, MakeEnd<Receiver>);
  }

  absl::StatusOr<std::unique_ptr<FabricOpening>> Connect(
      int nic, const NetHandle& handle, std::optional<int> /*traffic_class*/) override {
    RETURN_IF_ERROR(Nic(nic).status());
    ASSIGN_OR_RETURN(SocketSetConnector connector,
                     SocketSetConnector::Open(kHandleKind, handle, 2, kMaxTcpSockets + 1));
    return MakeOpening(std::move(connector), keeper_, MakeEnd<Sender>);
  }

 private:
  const std::vector<IpAddress> addresses_;
  const size_t sockets_;
  const std::shared_ptr<Keeper> keeper_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Fabric>> MakeTcpFabric(const Settings& settings) {
  ASSIGN_OR_RETURN(std::vector<IpAddress> addresses, LocalAddresses(settings.socket_ifname));
  ASSIGN_OR_RETURN(std::shared_ptr<Keeper> keeper, Keeper::Start());
  return std::make_unique<TcpFabric>(settings, std::move(addresses), std::move(keeper));
}

}  // namespace rccl
