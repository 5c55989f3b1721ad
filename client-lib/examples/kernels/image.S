/* Puts the file FATBIN into a program, for cuModuleLoadData. */
    .section .rodata
    .balign 16
    .globl kernel_image
    .hidden kernel_image
kernel_image:
    .incbin FATBIN

    .section .note.GNU-stack, "", %progbits
