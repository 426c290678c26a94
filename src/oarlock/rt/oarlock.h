/* The C interface of a compiled program, on 64-bit systems. interface.py has the same layouts.
 * Link an artifact's objects with the runtime's object and the C library. */
#ifndef OARLOCK_H
#define OARLOCK_H
#include <stdint.h>

/* Statuses. A positive one is the number of the artifact's failure, counted from 1. */
enum { OARLOCK_DONE = 0, OARLOCK_NO_MEMORY = -1, OARLOCK_ABORTED = -2, OARLOCK_REFUSED = -3 };

/* A dtype is DLPack's DLDataType as one number. A plain number, unlike a tensor, has no lanes. */
#define OARLOCK_DTYPE(code, bits) ((code) | (bits) << 8 | 1 << 16)
#define OARLOCK_NUMBER(dtype) ((dtype) & 0xFFFF)
enum { OARLOCK_INT = 0, OARLOCK_UINT = 1, OARLOCK_FLOAT = 2, OARLOCK_BOOL = 6 };

typedef struct {
  void *buffer; /* A reference to the runtime's buffer, or NULL. Inputs are only borrowed. */
  void *data;
  int32_t rank, dtype;
  const int64_t *strides; /* In elements. NULL is row-major and dense. */
  void *handle;           /* The client's object. It comes back where the very tensor does. */
  int64_t shape[9];
} oarlock_tensor;

typedef struct oarlock_context oarlock_context;

/* All that a program asks of its client. It must outlive the threads that it starts. */
typedef struct {
  int64_t threads;                              /* With 1, the next six are never called. */
  int64_t (*start_thread)(void (*)(void *), void *); /* -1 if it fails. */
  void *(*new_lock)(void);                      /* NULL if it fails. */
  void (*free_lock)(void *);
  void (*acquire)(void *, int waits);           /* `waits` is always 1. */
  void (*release)(void *);                      /* From any thread. */
  void (*yield)(void);
  int64_t (*clock)(void);                       /* Monotonic nanoseconds; may be coarse. */
  int64_t (*is_interrupted)(oarlock_context *); /* Polled. Not 0 aborts the run. */
  void (*before_long_work)(oarlock_context *);
  /* Returns a status. It clears the arguments, and if it succeeds, adopts dense results. */
  int64_t (*host_call)(oarlock_context *, int64_t site, oarlock_tensor *arguments,
                       int64_t argument_count, oarlock_tensor *results, int64_t result_count);
} oarlock_platform;

/* The state of one program for one run at a time. A client may put its own fields after it. */
struct oarlock_context {
  const oarlock_platform *platform;
  const void *const *constants; /* The artifact's, in order, each aligned to 64 bytes. */
  void *workspace;              /* NULL at first. It is kept from run to run. */
  int64_t next_poll;
};

/* Returns a status. Only DONE fills the outputs, which the caller then clears. */
int64_t oarlock_run(oarlock_context *, const oarlock_tensor *inputs, oarlock_tensor *outputs);
void oarlock_clear(oarlock_tensor *);
void oarlock_close(oarlock_context *); /* Frees the workspace. */
/* Gives a tensor a buffer for `data`, which `owner` holds until `drop(owner)`. Returns a status. */
int64_t oarlock_adopt(oarlock_tensor *, void *owner, void *data, void (*drop)(void *));
void oarlock_forget_workers(void); /* For the child of a fork. */

#endif
