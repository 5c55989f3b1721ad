/* Gather and scatter. A team is as wide as the typical piece, from one thread to a warp. */
#pragma once

#include "gpu-agent/kernels/walk.cuh"

#define LOADS_IN_FLIGHT 4U
#define SHORT_RUN_BYTES 64U

struct team {
    uint32_t member, size;
};

template <typename T> DEVICE void copy_elements(uint64_t dst, uint64_t src, uint32_t bytes, team team)
{
    uint32_t at = team.member * sizeof(T), step = team.size * sizeof(T);
#pragma unroll 1
    for (; at + (LOADS_IN_FLIGHT - 1) * step < bytes; at += LOADS_IN_FLIGHT * step) {
        T held[LOADS_IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
            held[i] = load<T>(src + (at + i * step));
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
            store<T>(dst + (at + i * step), held[i]);
    }
#pragma unroll 1
    for (; at < bytes; at += step)
        store<T>(dst + at, load<T>(src + at));
}

DEVICE uint32_t widest_access(uint32_t bits)
{
    bits |= VECTOR_BYTES;
    return bits & -bits;
}

/* Copies the start of a run, and returns how much. A long run takes up to three calls: up to where both sides
 * are aligned, the middle with the widest accesses, and the rest. */
DEVICE uint32_t copy_some(uint64_t dst, uint64_t src, uint32_t bytes, team team)
{
    if (bytes >= SHORT_RUN_BYTES) {
        uint32_t mask = widest_access(uint32_t(dst ^ src)) - 1, head = -uint32_t(dst) & mask;
        bytes = head ? head : bytes & ~mask;
    }
    uint32_t width = widest_access(uint32_t(dst | src) | bytes);
    if (width == 16)
        copy_elements<uint4>(dst, src, bytes, team);
    else if (width == 8)
        copy_elements<uint64_t>(dst, src, bytes, team);
    else if (width == 4)
        copy_elements<uint32_t>(dst, src, bytes, team);
    else if (width == 2)
        copy_elements<uint16_t>(dst, src, bytes, team);
    else
        copy_elements<uint8_t>(dst, src, bytes, team);
    return bytes;
}

DEVICE void copy_segment(const move &move, uint32_t segment, team team)
{
    uint32_t at = segment ? (segment << move.teams.segment_shift) - move.teams.phase : 0;
    uint32_t end = smaller(((segment + 1) << move.teams.segment_shift) - move.teams.phase, move.size);
    while (at < end) {
        run dst = locate(move.dst, at), src = locate(move.src, at);
        at += copy_some(dst.address, src.address, smaller(smaller(dst.bytes, src.bytes), end - at), team);
    }
}

DEVICE void copy_segments(const move &move)
{
    if (blockIdx.x >= move.blocks)
        return;
    each_thread([&](uint32_t thread) {
        uint32_t shift = move.teams.team_shift, teams = BLOCK_THREADS >> shift;
        uint32_t first = blockIdx.x * move.teams.rounds * teams + (thread >> shift);
#pragma unroll 1
        for (uint32_t round = 0; round < move.teams.rounds; round++)
            copy_segment(move, first + round * teams, {thread & ((1U << shift) - 1), 1U << shift});
    });
}
