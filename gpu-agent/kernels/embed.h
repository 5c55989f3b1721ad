#pragma once

/* Defines `name` as a pointer to the file's bytes. */
#define EMBED_FATBIN(name, path)                                                                             \
    __asm__(".pushsection .rodata\n.balign 16\n" #name "_bytes: .incbin \"" path "\"\n.popsection");         \
    extern const char name##_bytes[] __attribute__((visibility("hidden")));                                  \
    const void *const name = name##_bytes
