// Runs tasks on torch's own threads. A second pool would fight torch's for the cores, since both spin between jobs.
#pragma once

#include <stdint.h>

// `torch_parallel_for` of torch's stable C interface. It comes as an argument, so nothing here links to torch.
typedef void (*RangeFunction)(int64_t begin, int64_t end, void *context);
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain, RangeFunction run, void *context);

// Calls task(0) to task(count - 1). Each thread takes the next that is left, so a slow core holds nobody up.
template <class Task>
void for_each_task(ParallelFor parallel_for, int64_t count, const Task &task) {
    struct Queue {
        const Task &task;
        int64_t count;
        int64_t next;
    } queue = {task, count, 0};

    auto work = [](int64_t, int64_t, void *context) {
        Queue &queue = *(Queue *)context;
        while (true) {
            const int64_t index = __atomic_fetch_add(&queue.next, 1, __ATOMIC_RELAXED);
            if (index >= queue.count) return;
            queue.task(index);
        }
    };
    parallel_for(0, count, 1, work, &queue);
}
