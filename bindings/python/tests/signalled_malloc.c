// Sends SIGURG to new threads that spend their time inside malloc. A handler that allocates would deadlock.

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

// Larger than a thread's cache takes, so that malloc locks.
enum { BYTES = 5000 };

static atomic_bool is_over;

static void *allocate(void *unused) {
    while (!is_over) {
        void *volatile block = malloc(BYTES);
        free(block);
    }
    return unused;
}

void signal_threads(void) {
    for (int turn = 0; turn < 100; turn++) {
        pthread_t thread;
        is_over = 0;
        pthread_create(&thread, NULL, allocate, NULL);
        usleep(500);
        pthread_kill(thread, SIGURG);
        usleep(200);
        is_over = 1;
        pthread_join(thread, NULL);
    }
}
