/* One element at a time: for a few bytes, and for the ends of more. */
#define LOOPS scalar_loops
#define TARGET
#include "client-lib/reduce/loops.h"
