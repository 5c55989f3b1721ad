/* The kernels that REDUCE_KERNELS names. A thread reads an element of all inputs before it writes any output,
 * and waits for no other thread. */
#include "gpu-agent/kernels/arithmetic.cuh"
#include "gpu-agent/kernels/reduce.h"

/* A single element may have any alignment; more are whole, aligned vectors. */
template <typename T, unsigned N> DEVICE void load_elements(T (&values)[N], const void *base, uint64_t first)
{
    uint64_t address = uint64_t(base) + first * sizeof(T);
    if constexpr (N > 1) {
        uint4 vectors[N * sizeof(T) / sizeof(uint4)];
#pragma unroll
        for (unsigned i = 0; i < N * sizeof(T) / sizeof(uint4); i++)
            vectors[i] = load<uint4>(address + i * sizeof(uint4));
        memcpy(values, vectors, sizeof(values));
    } else if (address % sizeof(T) == 0) {
        values[0] = load<T>(address);
    } else {
        bits_of<T> bits = 0;
#pragma unroll 1
        for (unsigned i = sizeof(T); i-- > 0;)
            bits = bits << 8 | load<uint8_t>(address + i);
        memcpy(values, &bits, sizeof(T));
    }
}

template <typename T, unsigned N> DEVICE void store_elements(void *base, uint64_t first, const T (&values)[N])
{
    uint64_t address = uint64_t(base) + first * sizeof(T);
    if constexpr (N > 1) {
        uint4 vectors[N * sizeof(T) / sizeof(uint4)];
        memcpy(vectors, values, sizeof(values));
#pragma unroll
        for (unsigned i = 0; i < N * sizeof(T) / sizeof(uint4); i++)
            store(address + i * sizeof(uint4), vectors[i]);
    } else if (address % sizeof(T) == 0) {
        store(address, values[0]);
    } else {
        bits_of<T> bits = 0;
        memcpy(&bits, values, sizeof(T));
#pragma unroll 1
        for (unsigned i = 0; i < sizeof(T); i++, bits >>= 8)
            store(address + i, uint8_t(bits));
    }
}

template <typename Data, typename Sum, unsigned N>
DEVICE void load_input(Sum (&sums)[N], const reduction &reduction, unsigned input, uint64_t first)
{
    if (std::is_same_v<Data, Sum> || reduction.partial_inputs >> input & 1) {
        load_elements(sums, reduction.inputs[input], first);
        return;
    }
    Data data[N];
    load_elements(data, reduction.inputs[input], first);
#pragma unroll
    for (unsigned i = 0; i < N; i++)
        widen(data[i], sums[i]);
}

template <reduce_op op, typename Sum, unsigned N>
DEVICE void combine_all(Sum (&sums)[N], const Sum (&next)[N])
{
#pragma unroll
    for (unsigned i = 0; i < N; i++)
        sums[i] = combine<op>(sums[i], next[i]);
}

template <typename Data, typename Sum, unsigned N>
DEVICE void fold_inputs(Sum (&sums)[N], const reduction &reduction, uint64_t first)
{
    constexpr bool only_averages = std::is_integral_v<Data> && !std::is_same_v<Data, Sum>;
    load_input<Data>(sums, reduction, 0, first);
#pragma unroll 1
    for (unsigned input = 1; input < reduction.input_count; input++) {
        Sum next[N];
        load_input<Data>(next, reduction, input, first);
        if (only_averages || reduction.op == REDUCE_SUM || reduction.op == REDUCE_AVERAGE)
            combine_all<REDUCE_SUM>(sums, next);
        else if (reduction.op == REDUCE_PRODUCT)
            combine_all<REDUCE_PRODUCT>(sums, next);
        else if (reduction.op == REDUCE_MIN)
            combine_all<REDUCE_MIN>(sums, next);
        else
            combine_all<REDUCE_MAX>(sums, next);
    }
}

template <typename Data, typename Sum, unsigned N>
DEVICE void reduce_elements(const reduction &reduction, uint64_t first)
{
    constexpr bool may_average = !std::is_integral_v<Data> || !std::is_same_v<Data, Sum>;
    Sum sums[N];
    Data finals[N];
    fold_inputs<Data>(sums, reduction, first);
#pragma unroll
    for (unsigned i = 0; i < N; i++) {
        sums[i] = canonical(sums[i]);
        bool divides = may_average && reduction.op == REDUCE_AVERAGE;
        narrow(divides ? canonical(Sum(sums[i] / Sum(reduction.ranks))) : sums[i], finals[i]);
    }
#pragma unroll 1
    for (unsigned output = 0; output < reduction.output_count; output++) {
        if (may_average && reduction.partial_outputs >> output & 1)
            store_elements(reduction.outputs[output], first, sums);
        else
            store_elements(reduction.outputs[output], first, finals);
    }
}

template <typename Data, typename Sum> DEVICE void reduce_all(const reduce_launch &launch)
{
    constexpr unsigned lanes = REDUCE_VECTOR_BYTES / sizeof(Data);
    each_thread([&](uint32_t thread) {
        uint64_t own = uint64_t(blockIdx.x) * REDUCE_THREADS + thread,
                 all = uint64_t(gridDim.x) * REDUCE_THREADS;
        uint64_t in_vectors = launch.vectors * lanes;
#pragma unroll 1
        for (uint64_t i = own; i < launch.vectors; i += all)
            reduce_elements<Data, Sum, lanes>(launch.reduction, launch.head + i * lanes);
#pragma unroll 1
        for (uint64_t i = own; i < launch.reduction.count - in_vectors; i += all)
            reduce_elements<Data, Sum, 1>(launch.reduction, i < launch.head ? i : i + in_vectors);
    });
}

#define REDUCE_KERNEL(name, Data, Sum)                                                                       \
    extern "C" __global__ void __launch_bounds__(REDUCE_THREADS, 2)                                          \
        name(const __grid_constant__ reduce_launch launch)                                                   \
    {                                                                                                        \
        reduce_all<Data, Sum>(launch);                                                                       \
    }

REDUCE_KERNELS(REDUCE_KERNEL)
