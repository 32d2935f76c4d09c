// A load of data that will not be read again. The tests put a plain C++ version in this file's place.
#pragma once
#include <platform.cuh>

// The cache gives up these lines first, so what is still to be read stays there longer.
template <class Packed>
INLINE Packed load_for_last_time(const Packed* from) {
    if constexpr (sizeof(Packed) == 16 && STREAM) {
        Packed pack;
        uint4& words = reinterpret_cast<uint4&>(pack);
        asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                     : "l"(from)
                     : "memory");
        return pack;
    } else {
        return *from;
    }
}
