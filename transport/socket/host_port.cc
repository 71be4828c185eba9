#include "transport/socket/host_port.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <cerrno>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace rccl {
namespace {

constexpr size_t kMaxNameBytes = 254;

std::optional<IpAddress> Literal(const std::string& host) {
  sockaddr_in v4 = {};
  v4.sin_family = AF_INET;
  if (inet_pton(AF_INET, host.c_str(), &v4.sin_addr) == 1) {
    return IpAddress::From(reinterpret_cast<const sockaddr*>(&v4));
  }
  sockaddr_in6 v6 = {};
  v6.sin6_family = AF_INET6;
  if (inet_pton(AF_INET6, host.c_str(), &v6.sin6_addr) != 1) return std::nullopt;
  return IpAddress::From(reinterpret_cast<const sockaddr*>(&v6));
}

// Digits and dots alone are a mistyped address, which the resolver would take for another.
bool IsName(std::string_view host) {
  const auto in_name = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
  };
  return host.size() <= kMaxNameBytes && std::ranges::all_of(host, in_name) &&
         host.find_first_not_of("0123456789.") != std::string_view::npos;
}

absl::Status Malformed(std::string_view why) {
  return absl::InvalidArgumentError(absl::StrCat(why, "; it takes HOST:PORT or [IPV6]:PORT"));
}

}  // namespace

absl::StatusOr<HostPort> HostPort::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || text.ends_with(']')) return Malformed("there is no port");
  uint32_t port = 0;
  if (!absl::SimpleAtoi(text.substr(colon + 1), &port) || port < 1 || port > UINT16_MAX) {
    return Malformed("the port is not a number from 1 to 65535");
  }
  std::string_view host = absl::StripAsciiWhitespace(text.substr(0, colon));
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const std::optional<IpAddress> literal = Literal(std::string(host.substr(0, host.find('%'))));
  if (!literal) {
    if (bracketed || !IsName(host)) return Malformed("the host is neither an address nor a name");
    return HostPort(host, static_cast<uint16_t>(port));
  }
  if (!bracketed && absl::StrContains(host, ':')) {
    return Malformed("an IPv6 address needs brackets, and a port after them");
  }
  if (absl::StrContains(host, '%') || (literal->v6 && literal->IsLinkLocal())) {
    return absl::InvalidArgumentError("link-local IPv6 addresses and zones are not supported");
  }
  return HostPort(*literal, static_cast<uint16_t>(port));
}

std::string HostPort::ToString() const {
  return absl::StrContains(host_, ':') ? absl::StrCat("[", host_, "]:", port_)
                                       : absl::StrCat(host_, ":", port_);
}

absl::StatusOr<std::vector<IpAddress>> HostPort::Resolve() const {
  if (const std::optional<IpAddress> literal = Literal(host_)) return std::vector{*literal};
  addrinfo hints = {};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  const int error = getaddrinfo(host_.c_str(), nullptr, &hints, &list);
  if (error == EAI_SYSTEM) return SystemError(errno, "looking the host's name up");
  if (error != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot find the host ", host_, ": ", gai_strerror(error)));
  }
  std::vector<IpAddress> addresses;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    const std::optional<IpAddress> address = IpAddress::From(entry->ai_addr);
    if (address && !(address->v6 && address->IsLinkLocal()) && addresses.size() < kMaxAddresses &&
        std::ranges::find(addresses, *address) == addresses.end()) {
      addresses.push_back(*address);
    }
  }
  freeaddrinfo(list);
  if (!addresses.empty()) return addresses;
  return absl::InvalidArgumentError(
      absl::StrCat("the host ", host_, " has only link-local IPv6 addresses"));
}

absl::StatusOr<Socket> HostPort::Listen() const {
  ASSIGN_OR_RETURN(const std::vector<IpAddress> addresses, Resolve());
  const bool narrow = Literal(host_) || absl::StrContainsIgnoreCase(host_, "localhost");
  absl::Status failure;
  for (const IpAddress& address : addresses) {
    // Only an address of this host can be bound.
    const absl::Status own = Socket::ListenTcp(address).status();
    if (own.ok()) return Socket::ListenTcp(narrow ? std::optional(address) : std::nullopt, port_);
    failure.Update(own);
  }
  return failure;
}

}  // namespace rccl
