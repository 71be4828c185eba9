// Kernels' loads and stores of users' data, which may have any length and alignment.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstddef>
#include <cstdint>

namespace rccl {

template <typename T>
DEVICE_FUNCTION const T* As(const std::byte* address) {
  return reinterpret_cast<const T*>(address);
}
template <typename T>
DEVICE_FUNCTION T* As(std::byte* address) {
  return reinterpret_cast<T*>(address);
}

DEVICE_FUNCTION uint32_t LowBits(const void* address) {
  return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(address));
}

DEVICE_FUNCTION uint32_t LaneInWave() { return device::ThreadIndex() % device::WaveSize(); }

// What a wave loads or stores at once.
DEVICE_FUNCTION uint32_t RowBytes() { return 16 * device::WaveSize(); }

// Numbers a block's threads so that the first are all in different waves. A wave's threads wait for
// each other's fences, and read different arguments one after another.
DEVICE_FUNCTION uint32_t IndexAcrossWaves() {
  return LaneInWave() * (device::BlockSize() / device::WaveSize()) +
         device::ThreadIndex() / device::WaveSize();
}

template <typename Job>
DEVICE_FUNCTION void ForEachAcrossWaves(uint32_t count, const Job& job) {
#pragma unroll 1
  for (uint32_t i = IndexAcrossWaves(); i < count; i += device::BlockSize()) job(i);
}

DEVICE_FUNCTION uint32_t Lesser(uint32_t a, uint32_t b) { return a < b ? a : b; }

// Calls `job` with a zero of the widest type, of at most 4 bytes, whose size divides `bits`.
template <typename Job>
DEVICE_FUNCTION void WithUnitOf(uint32_t bits, const Job& job) {
  if (bits % 4 == 0) {
    job(uint32_t{0});
  } else if (bits % 2 == 0) {
    job(uint16_t{0});
  } else {
    job(uint8_t{0});
  }
}

// A whole word at an even address.
DEVICE_FUNCTION uint64_t LoadEvenWord(const std::byte* from) {
  uint64_t word = 0;
#pragma unroll
  for (uint32_t at = 0; at < 8; at += 2) {
    word |= uint64_t{device::Load(As<uint16_t>(from + at))} << (8 * at);
  }
  return word;
}

DEVICE_FUNCTION void StoreEvenWord(std::byte* to, uint64_t word) {
#pragma unroll
  for (uint32_t at = 0; at < 8; at += 2) {
    device::Store(As<uint16_t>(to + at), static_cast<uint16_t>(word >> (8 * at)));
  }
}

// The first `valid` bytes at `from`, at most 8, padded with zeros.
DEVICE_FUNCTION uint64_t LoadWord(const std::byte* from, uint32_t valid) {
  if (valid >= 8 && LowBits(from) % 8 == 0) return device::Load(As<uint64_t>(from));
  uint64_t word = 0;
  WithUnitOf(LowBits(from) | Lesser(valid, 8),
             [&]<typename Unit>(Unit) __attribute__((always_inline)) {
               // No load waits for another, since none is used under its condition.
               Unit units[8 / sizeof(Unit)] = {};
#pragma unroll
               for (uint32_t at = 0; at < 8; at += sizeof(Unit)) {
                 if (at < valid) units[at / sizeof(Unit)] = device::Load(As<Unit>(from + at));
               }
#pragma unroll
               for (uint32_t at = 0; at < 8; at += sizeof(Unit)) {
                 word |= uint64_t{units[at / sizeof(Unit)]} << (8 * at);
               }
             });
  return word;
}

DEVICE_FUNCTION void StoreWord(std::byte* to, uint64_t word, uint32_t valid) {
  if (valid >= 8 && LowBits(to) % 8 == 0) return device::Store(As<uint64_t>(to), word);
  WithUnitOf(LowBits(to) | Lesser(valid, 8),
             [&]<typename Unit>(Unit) __attribute__((always_inline)) {
#pragma unroll
               for (uint32_t at = 0; at < 8; at += sizeof(Unit)) {
                 if (at < valid) {
                   device::Store(As<Unit>(to + at), static_cast<Unit>(word >> (8 * at)));
                 }
               }
             });
}

}  // namespace rccl
