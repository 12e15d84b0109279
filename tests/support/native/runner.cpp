// Runs the CPU kernels in a process of their own, which may be an emulator. support/native_builds.py is the other end.
//
// A request is a function's name in 32 bytes, the number of arguments, and for each a value and whether it is a tensor.
// A tensor's value is its size, and its bytes follow. The answer is the result, and then each tensor's bytes.

#include <stdio.h>
#include <sys/mman.h>

#include "kernels.cpp"

constexpr int MOST_ARGUMENTS = 20;
constexpr int64_t PAGE = 1 << 16;

int32_t run_serially(int64_t begin, int64_t end, int64_t, RangeFunction run, void *context) {
    run(begin, end, context);
    return 0;
}

int64_t read_word() {
    int64_t word;
    if (fread(&word, sizeof word, 1, stdin) != 1) exit(1);
    return word;
}

// It ends at a forbidden page, so that reading or writing past its end is a crash.
char *guarded_memory(int64_t size) {
    const int64_t allowed = divide_up(size, PAGE) * PAGE;
    char *start = (char *)mmap(nullptr, allowed + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + allowed, PAGE, PROT_NONE);
    return start + allowed - size;
}

template <class... Arguments>
int call(int (*function)(ParallelFor, Arguments...), const int64_t *words) {
    struct InOrder {  // braces evaluate their items from left to right
        int result;
        InOrder(decltype(function) function, Arguments... arguments) : result(function(run_serially, arguments...)) {}
    };
    return InOrder{function, load<Arguments>(words++)...}.result;
}

int call_by_name(const char *name, const int64_t *words) {
    if (!strcmp(name, "product")) return call(product, words);
    if (!strcmp(name, "unpack_matrix")) return call(unpack_matrix, words);
    if (!strcmp(name, "rms_norm")) return call(rms_norm, words);
    if (!strcmp(name, "mamba_convolve")) return call(mamba_convolve, words);
    if (!strcmp(name, "mamba_scan")) return call(mamba_scan, words);
    if (!strcmp(name, "self_attention")) return call(self_attention, words);
    if (!strcmp(name, "read_memory")) return call(read_memory, words);
    return check_cpu();
}

int main() {
    char name[32];
    while (fread(name, sizeof name, 1, stdin) == 1) {
        int64_t words[MOST_ARGUMENTS];
        int64_t sizes[MOST_ARGUMENTS] = {};
        const int64_t count = read_word();
        for (int i = 0; i < count; i++) {
            words[i] = read_word();
            if (!read_word()) continue;
            sizes[i] = words[i];
            words[i] = (int64_t)guarded_memory(sizes[i]);
            if (sizes[i] && fread((void *)words[i], sizes[i], 1, stdin) != 1) exit(1);
        }
        const int64_t result = call_by_name(name, words);
        fwrite(&result, sizeof result, 1, stdout);
        for (int i = 0; i < count; i++) {
            if (sizes[i]) fwrite((void *)words[i], sizes[i], 1, stdout);
        }
        fflush(stdout);
    }
}
