/* A client of oarlock.h with POSIX threads. The test writes signature.h, and the files read here. */
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "oarlock.h"
#include "signature.h" /* inputs, IMAGE, CONSTANTS */

static int threads_started, is_stopping;

static int64_t start_thread(void (*work)(void *), void *worker) {
  pthread_t thread;
  threads_started++;
  return pthread_create(&thread, NULL, (void *(*)(void *))work, worker) ? -1 : 0;
}

static void *new_lock(void) {
  sem_t *lock = malloc(sizeof *lock);
  sem_init(lock, 0, 1);
  return lock;
}

static void acquire(void *lock, int waits) { sem_wait(lock); }
static void release(void *lock) { sem_post(lock); }
static void yield(void) { sched_yield(); }
static int64_t is_interrupted(oarlock_context *context) { return is_stopping; }
static void before_long_work(oarlock_context *context) {}

static int64_t seconds_apart(void) {
  static int64_t now;
  return now += 1000000000;
}

static void *contents(const char *path) {
  FILE *file = fopen(path, "rb");
  fseek(file, 0, SEEK_END);
  size_t size = ftell(file);
  void *data = aligned_alloc(64, size / 64 * 64 + 64);
  rewind(file);
  if (fread(data, 1, size, file) != size) abort();
  fclose(file);
  return data;
}

int main(void) {
  static const oarlock_platform platform = {
      .threads = 2, .start_thread = start_thread, .new_lock = new_lock, .free_lock = free,
      .acquire = acquire, .release = release, .yield = yield, .clock = seconds_apart,
      .is_interrupted = is_interrupted, .before_long_work = before_long_work};
  const void *constants[CONSTANTS];
  for (int i = 0; i < CONSTANTS; i++) {
    char path[32];
    sprintf(path, "constants/%d", i);
    constants[i] = contents(path);
  }
  oarlock_context context = {.platform = &platform, .constants = constants};
  oarlock_tensor scores;
  inputs[IMAGE].data = contents("image");

  inputs[IMAGE].shape[1]++;
  if (oarlock_run(&context, inputs, &scores) != OARLOCK_REFUSED) return 1;
  inputs[IMAGE].shape[1]--;
  is_stopping = 1;
  if (oarlock_run(&context, inputs, &scores) != OARLOCK_ABORTED) return 2;
  is_stopping = 0;
  for (int run = 0; run < 2; run++) {
    if (oarlock_run(&context, inputs, &scores) != OARLOCK_DONE) return 3;
    if (scores.rank != 2 || scores.dtype != OARLOCK_DTYPE(OARLOCK_FLOAT, 32)) return 4;
    fwrite(scores.data, sizeof(float), scores.shape[0] * scores.shape[1], stdout);
    oarlock_clear(&scores);
  }
  oarlock_close(&context);
  return threads_started == 1 ? 0 : 5;
}
