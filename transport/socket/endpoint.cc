#include "transport/socket/endpoint.h"

#include <cstring>

#include "absl/strings/str_cat.h"

namespace rccl {
namespace {

uint64_t Checksum(const InvitationBytes& bytes) {
  return KeyedHash(Secret{}, BytesOf(bytes).substr(0, kMaxSealedBytes));
}

}  // namespace

std::string Endpoint::Describe() const {
  std::string text = absl::StrCat("port ", port);
  const char* separator = " of ";
  for (const IpAddress& address : addresses) {
    absl::StrAppend(&text, std::exchange(separator, " or "), address.ToString());
  }
  return text;
}

std::string Endpoint::UnixName() const {
  return absl::StrCat("rccl-", absl::Hex(id, absl::kZeroPad16));
}

void PutEndpoint(WireWriter& writer, const Endpoint& endpoint) {
  writer.Put(endpoint.id);
  writer.Put(endpoint.key);
  writer.Put(endpoint.port);
  writer.Put(static_cast<uint32_t>(endpoint.addresses.size()));
  for (const IpAddress& address : endpoint.addresses) {
    writer.Put(static_cast<uint8_t>(address.size_bytes()));
    for (size_t i = 0; i < address.size_bytes(); ++i) writer.Put(address.bytes[i]);
  }
}

Endpoint GetEndpoint(WireReader& reader) {
  Endpoint endpoint;
  endpoint.id = reader.Get<uint64_t>();
  endpoint.key = reader.Get<Secret>();
  endpoint.port = reader.Get<uint16_t>();
  endpoint.addresses.resize(reader.GetAtMost(kMaxAddresses));
  for (IpAddress& address : endpoint.addresses) {
    const auto size_bytes = reader.Get<uint8_t>();
    reader.Require(size_bytes == 4 || size_bytes == 16);
    address.v6 = size_bytes == 16;
    for (size_t i = 0; i < address.size_bytes(); ++i) address.bytes[i] = reader.Get<uint8_t>();
  }
  return endpoint;
}

InvitationBytes Seal(std::string_view body) {
  InvitationBytes bytes{};
  body.copy(reinterpret_cast<char*>(bytes.data()), kMaxSealedBytes);
  const uint64_t checksum = Checksum(bytes);
  std::memcpy(bytes.data() + kMaxSealedBytes, &checksum, sizeof(checksum));
  return bytes;
}

std::string_view Unseal(const InvitationBytes& bytes) {
  if (BytesOf(bytes).substr(kMaxSealedBytes) != BytesOf(Checksum(bytes))) return {};
  return BytesOf(bytes).substr(0, kMaxSealedBytes);
}

InvitationBytes EncodeInvitation(uint32_t kind, Invitation invitation) {
  for (;; invitation.endpoint.addresses.pop_back()) {
    WireWriter writer;
    writer.Put(kind);
    writer.Put(invitation.topic);
    PutEndpoint(writer, invitation.endpoint);
    const std::string body = writer.Take();
    if (body.size() <= kMaxSealedBytes) return Seal(body);
  }
}

std::optional<Invitation> DecodeInvitation(uint32_t kind, const InvitationBytes& bytes) {
  WireReader reader(Unseal(bytes));
  reader.Require(reader.Get<uint32_t>() == kind);
  Invitation invitation;
  invitation.topic = reader.Get<uint64_t>();
  invitation.endpoint = GetEndpoint(reader);
  if (!reader.ok()) return std::nullopt;
  return invitation;
}

}  // namespace rccl
