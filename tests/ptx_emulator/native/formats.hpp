// Float formats. Encoding rounds to nearest even and gives the NaN that the GPU gives.
#pragma once

#include <cmath>

#include "machine.hpp"

template <class To, class From>
To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

inline u32 round_off_bits(u32 bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// Rounding this again, to a narrower format, equals rounding `exact` once.
inline float round_to_odd(double exact) {
  float nearest = exact;
  u32 toward_zero = bit_cast<u32>(nearest) - (std::fabs(nearest) > std::fabs(exact));
  return bit_cast<float>(toward_zero | (nearest != exact));
}

struct Float32 {
  static constexpr int BITS = 32;
  static constexpr float SMALLEST_NORMAL = 0x1p-126f;
  static float decode(u64 code) { return bit_cast<float>(u32(code)); }
  static u32 encode(float value) { return value != value ? 0x7fffffff : bit_cast<u32>(value); }
};

struct BFloat16 {
  static constexpr int BITS = 16;
  static constexpr float SMALLEST_NORMAL = 0x1p-126f;
  static float decode(u64 code) { return bit_cast<float>(u32(code) << 16); }
  static u32 encode(float value) {
    return value != value ? 0x7fff : round_off_bits(bit_cast<u32>(value), 16);
  }
};

// Values too large for the format get the code LARGEST; codes above it are NaN.
template <int WIDTH, int MANTISSA, int BIAS, u32 LARGEST, bool HAS_INFINITY>
struct SmallFloat {
  static constexpr int BITS = WIDTH;
  static constexpr u32 SIGN = 1u << (BITS - 1);
  static constexpr float SMALLEST_NORMAL = 1.0f / (1 << (BIAS - 1));

  static float decode(u64 code) {
    u32 magnitude = code & (SIGN - 1);
    float value = bit_cast<float>(magnitude << (23 - MANTISSA)) * (0x1p127f / (1 << BIAS));
    if (HAS_INFINITY && magnitude == LARGEST) value = INFINITY;
    if (magnitude > LARGEST) value = NAN;
    return u32(code) & SIGN ? -value : value;
  }

  static u32 encode(float value) {
    if (value != value) return SIGN - 1;
    float size = std::fabs(value);
    u32 code =
        size < SMALLEST_NORMAL
            ? u32(std::nearbyint(size / SMALLEST_NORMAL * (1 << MANTISSA)))
            : round_off_bits(bit_cast<u32>(size), 23 - MANTISSA) - ((127 - BIAS) << MANTISSA);
    return std::min(code, LARGEST) | (bit_cast<u32>(value) >> (32 - BITS) & SIGN);
  }
};

using Float16 = SmallFloat<16, 10, 15, 0x7c00, true>;
using FloatE4M3 = SmallFloat<8, 3, 7, 0x7e, false>;
