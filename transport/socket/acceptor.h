// A listener that admits only callers who know its key.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "transport/socket/endpoint.h"
#include "transport/socket/handshake.h"
#include "transport/socket/socket.h"

namespace rccl {

// Callers that have proved nothing yet: beyond this many the oldest is dropped, as is one this old.
inline constexpr size_t kMaxStrangers = 64;
inline constexpr absl::Duration kStrangerTimeout = absl::Seconds(10);

// Never blocks. Not thread-safe.
class Acceptor {
 public:
  struct Options {
    bool unix_socket = false;  // Besides TCP.
    // For the Response of a caller whose Hello was right.
    absl::Duration patience = absl::Minutes(2);
    Watcher watcher;
  };
  struct Admitted {
    Socket socket;
    Introduction caller;
  };

  // Draws an id and a key, and listens on `addresses`.
  static absl::StatusOr<Acceptor> Open(std::vector<IpAddress> addresses, const Options& options);
  // Serves `listener` with a key that people typed: see kTypedKey.
  static absl::StatusOr<Acceptor> WithTypedKey(Socket listener, const Secret& key,
                                               const Options& options);

  const Endpoint& endpoint() const { return endpoint_; }

  // Hears everything that callers have said so far. Call it when the watcher reports, and by
  // next_timer().
  std::vector<Admitted> Advance();
  absl::Time next_timer() const;

  // Whether this caller has been challenged, and so may already believe that it is connected.
  bool IsGreeting(uint64_t caller_id) const;
  // Why the last Advance left callers waiting: no descriptors, as a rule. It keeps trying.
  const absl::Status& trouble() const { return trouble_; }
  // Whether a caller has been sent kWrongKey.
  bool met_wrong_key() const { return met_wrong_key_; }

 private:
  struct Caller {
    Socket socket;  // Empty once admitted or dropped.
    absl::Time deadline;
    bool challenged = false;
    size_t filled_bytes = 0;
    Hello hello;
    Secret challenge_nonce{};
    Response response;
  };

  explicit Acceptor(const Options& options) : options_(options) {}
  absl::Status AcceptFrom(Socket& listener, std::vector<Admitted>& admitted);
  void Hear(Caller& caller, std::vector<Admitted>& admitted);
  // True once the caller is to be admitted; an error if it is to be dropped.
  absl::StatusOr<bool> Converse(Caller& caller);
  // Drops the oldest stranger if there are more than `most`.
  bool DropStrangerBeyond(size_t most);

  Options options_;
  Endpoint endpoint_;
  bool typed_key_ = false;
  bool met_wrong_key_ = false;
  std::vector<Socket> listeners_;
  std::list<Caller> callers_;  // Oldest first.
  absl::Status trouble_;
  absl::Time retry_at_ = absl::InfiniteFuture();
};

}  // namespace rccl
