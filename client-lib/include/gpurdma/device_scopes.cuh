/* What gpurdma_device.cuh is built on: ordered accesses, a clock, and the scopes thread, warp and block. Of
 * these, only the scopes' names are public.
 *
 * Read-modify-writes go to device memory alone, since a GPU's atomics on host memory are not atomic for the
 * CPU. A host compiler gets the same from its builtins. An emulator of CUDA defines GPURDMA_EMULATED, CUDA's
 * intrinsics, and the two functions that are used under that name. */
#ifndef GPURDMA_DEVICE_SCOPES_CUH
#define GPURDMA_DEVICE_SCOPES_CUH

#include <stdint.h>

#ifdef __CUDACC__
#define GPURDMA_INLINE __device__ __forceinline__
#else
#include <sched.h>
#include <time.h>
#if defined(__OPTIMIZE__) && !defined(GPURDMA_EMULATED)
#define GPURDMA_INLINE inline __attribute__((always_inline))
#else
#define GPURDMA_INLINE inline
#endif
#endif

namespace gpurdma
{
namespace detail
{

#ifdef __CUDACC__

#define GPURDMA_LOAD(name, instruction, order)                                                               \
    GPURDMA_INLINE uint64_t name(uint64_t address)                                                           \
    {                                                                                                        \
        uint64_t value;                                                                                      \
        asm volatile(instruction ".u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");                  \
        return value;                                                                                        \
    }

#define GPURDMA_STORE(name, instruction, order)                                                              \
    GPURDMA_INLINE void name(uint64_t address, uint64_t value)                                               \
    {                                                                                                        \
        asm volatile(instruction ".u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");                    \
    }

GPURDMA_INLINE void store_pair(uint64_t address, uint64_t low, uint64_t high)
{
    asm volatile("st.relaxed.sys.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(low), "l"(high) : "memory");
}

GPURDMA_INLINE uint64_t now()
{
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

GPURDMA_INLINE void pause()
{
    __nanosleep(20);
}

#endif

GPURDMA_INLINE unsigned long long *word_at(uint64_t address)
{
#ifdef GPURDMA_EMULATED
    return static_cast<unsigned long long *>(emulated_pointer(address, sizeof(uint64_t)));
#else
    return reinterpret_cast<unsigned long long *>(address);
#endif
}

#ifndef __CUDACC__

#define GPURDMA_LOAD(name, instruction, order)                                                               \
    inline uint64_t name(uint64_t address)                                                                   \
    {                                                                                                        \
        return __atomic_load_n(word_at(address), order);                                                     \
    }

#define GPURDMA_STORE(name, instruction, order)                                                              \
    inline void name(uint64_t address, uint64_t value)                                                       \
    {                                                                                                        \
        __atomic_store_n(word_at(address), value, order);                                                    \
    }

inline void store_pair(uint64_t address, uint64_t low, uint64_t high)
{
    __atomic_store_n(word_at(address), low, __ATOMIC_RELAXED);
    __atomic_store_n(word_at(address + 8), high, __ATOMIC_RELAXED);
}

inline uint64_t now()
{
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return uint64_t(time.tv_sec) * 1000000000 + uint64_t(time.tv_nsec);
}

inline void pause()
{
#ifdef GPURDMA_EMULATED
    emulated_pause();
#else
    sched_yield();
#endif
}

#endif

GPURDMA_LOAD(acquire_system, "ld.acquire.sys", __ATOMIC_ACQUIRE)
GPURDMA_LOAD(acquire_gpu, "ld.acquire.gpu", __ATOMIC_ACQUIRE)
GPURDMA_LOAD(load_gpu, "ld.relaxed.gpu", __ATOMIC_RELAXED)
GPURDMA_STORE(release_system, "st.release.sys", __ATOMIC_RELEASE)
GPURDMA_STORE(release_gpu, "st.release.gpu", __ATOMIC_RELEASE)
GPURDMA_STORE(store_system, "st.relaxed.sys", __ATOMIC_RELAXED)
#undef GPURDMA_LOAD
#undef GPURDMA_STORE

#if defined(__CUDACC__) || defined(GPURDMA_EMULATED)

GPURDMA_INLINE uint64_t fetch_add(uint64_t address, uint64_t addend)
{
    return atomicAdd(word_at(address), static_cast<unsigned long long>(addend));
}

GPURDMA_INLINE uint64_t fetch_max(uint64_t address, uint64_t value)
{
    return atomicMax(word_at(address), static_cast<unsigned long long>(value));
}

#else

inline uint64_t fetch_add(uint64_t address, uint64_t addend)
{
    return __atomic_fetch_add(word_at(address), addend, __ATOMIC_RELAXED);
}

inline uint64_t fetch_max(uint64_t address, uint64_t value)
{
    unsigned long long seen = load_gpu(address);
    while (seen < value && !__atomic_compare_exchange_n(word_at(address), &seen, value, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
    return seen;
}

#endif

/* The clock is first read when something has to wait. */
class patience
{
  public:
    explicit GPURDMA_INLINE patience(uint64_t nanoseconds) : limit_(nanoseconds), began_(0)
    {
    }

    GPURDMA_INLINE bool is_over()
    {
        if (limit_ == ~uint64_t(0))
            return false;
        uint64_t time = now();
        if (!began_ || time < began_) /* a GPU's clock can be set back */
            began_ = time;
        return time - began_ >= limit_;
    }

  private:
    uint64_t limit_, began_;
};

} // namespace detail

/* A scope's sync, choose and count are barriers that order its threads' memory accesses. choose tells whether
 * any thread offers its value, and if so gives one such value to all. count returns how many threads are in,
 * and sets each one's position among them. */

struct thread {
    static GPURDMA_INLINE unsigned rank()
    {
        return 0;
    }

    static GPURDMA_INLINE unsigned size()
    {
        return 1;
    }

    static GPURDMA_INLINE void sync()
    {
    }

    static GPURDMA_INLINE bool choose(bool offers, uint64_t &)
    {
        return offers;
    }

    static GPURDMA_INLINE unsigned count(bool is_in, unsigned &position)
    {
        position = 0;
        return is_in;
    }
};

#if defined(__CUDACC__) || defined(GPURDMA_EMULATED)

namespace detail
{

GPURDMA_INLINE unsigned thread_in_block()
{
    return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

GPURDMA_INLINE unsigned threads_in_block()
{
    return blockDim.x * blockDim.y * blockDim.z;
}

} // namespace detail

/* A block's last warp may be short. */
struct warp {
    static GPURDMA_INLINE unsigned rank()
    {
        return detail::thread_in_block() % 32;
    }

    static GPURDMA_INLINE unsigned size()
    {
        unsigned rest = detail::threads_in_block() - (detail::thread_in_block() - rank());
        return rest < 32 ? rest : 32;
    }

    static GPURDMA_INLINE unsigned lanes()
    {
        return ~0U >> (32 - size());
    }

    static GPURDMA_INLINE void sync()
    {
        __syncwarp(lanes());
    }

    static GPURDMA_INLINE bool choose(bool offers, uint64_t &value)
    {
        sync(); /* votes and shuffles order no memory */
        unsigned offering = __ballot_sync(lanes(), offers);
        if (offering)
            value = __shfl_sync(lanes(), static_cast<unsigned long long>(value), __ffs(int(offering)) - 1);
        return offering != 0;
    }

    static GPURDMA_INLINE unsigned count(bool is_in, unsigned &position)
    {
        sync();
        unsigned in = __ballot_sync(lanes(), is_in);
        position = unsigned(__popc(in & ((1U << rank()) - 1)));
        return unsigned(__popc(in));
    }
};

struct block {
    static GPURDMA_INLINE unsigned rank()
    {
        return detail::thread_in_block();
    }

    static GPURDMA_INLINE unsigned size()
    {
        return detail::threads_in_block();
    }

    static GPURDMA_INLINE void sync()
    {
        __syncthreads();
    }

    static GPURDMA_INLINE bool choose(bool offers, uint64_t &value)
    {
        __shared__ unsigned long long chosen;
        if (offers)
            atomicExch(&chosen, static_cast<unsigned long long>(value));
        if (!__syncthreads_or(offers))
            return false;
        value = chosen;
        sync();
        return true;
    }

    static GPURDMA_INLINE unsigned count(bool is_in, unsigned &position)
    {
        __shared__ unsigned counts[32];
        unsigned in_warp = warp::count(is_in, position), total = 0;
        if (warp::rank() == 0)
            counts[rank() / 32] = in_warp;
        sync();
        for (unsigned other = 0; other * 32 < size(); other++) {
            position += other < rank() / 32 ? counts[other] : 0;
            total += counts[other];
        }
        sync();
        return total;
    }
};

#endif

} // namespace gpurdma

#endif
