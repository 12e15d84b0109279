// What each library exports for ops/native_library.py.
//
// Every argument is a pointer, a 64-bit integer or a double, and every tensor is contiguous.
// The result is 0, or else an errno.
#pragma once

#include <errno.h>

#define EXPORTED extern "C" __attribute__((visibility("default"))) int

// Changes with the functions' arguments, so that a library which was built from older sources is not used.
EXPORTED interface_version() { return 1; }

// Whether this CPU can run the library.
EXPORTED check_cpu();
