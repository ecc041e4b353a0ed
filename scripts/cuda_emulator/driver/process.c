// What one process shares with the launcher: settings, the log, violations and injection counters.
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "driver.h"

enum { LINE_BYTES = 1024 };

Settings settings;
pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
_Thread_local const char *current_call;

static pid_t pid;
static int log_file = -1;
static char violations_path[4096];
static u64 injection_at[NUM_INJECTIONS];  // 0 for never.
static _Atomic u64 *injection_counters;   // A file that all the command's processes map.

static const char *setting(const char *name) {
  const char *value = getenv(name);
  if (!value) {
    fprintf(stderr, "emulate-cuda: %s is not set: keep the launcher's environment\n", name);
    _exit(1);
  }
  return value;
}

static u64 number(const char *name) { return strtoull(setting(name), NULL, 10); }

static void check_for_leaks(int status, void *unused) {
  if (status != 0 || getpid() != pid) return;
  enter_call("exit");
  report_leaks();
  leave_call(NULL);
}

static void map_injection_counters(void) {
  const char *path = setting("EMULATE_CUDA_COUNTERS");
  int file = open(path, O_RDWR | O_CLOEXEC);
  injection_counters =
      mmap(NULL, NUM_INJECTIONS * sizeof(u64), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (injection_counters == MAP_FAILED) {
    fprintf(stderr, "emulate-cuda: cannot map %s: has the launcher exited?\n", path);
    _exit(1);
  }
  close(file);
}

__attribute__((constructor)) static void set_up(void) {
  pid = getpid();
  settings = (Settings){
      .num_cards = number("EMULATE_CUDA_CARDS"),
      .card_bytes = number("EMULATE_CUDA_MEMORY"),
      .capability = number("EMULATE_CUDA_CAPABILITY"),
      .runs_kernels = number("EMULATE_CUDA_KERNELS"),
      .holds = number("EMULATE_CUDA_HOLD"),
      .profiles = number("EMULATE_CUDA_PROFILE"),
      .sampling = {number("EMULATE_CUDA_SAMPLE"), number("EMULATE_CUDA_PROBE")},
  };
  injection_at[KERNEL_FAULT] = number("EMULATE_CUDA_KERNEL_FAULT");
  injection_at[FAILED_ALLOCATION] = number("EMULATE_CUDA_ALLOCATION");
  injection_at[LOST_CARD] = number("EMULATE_CUDA_LOST_CARD");
  map_injection_counters();
  snprintf(violations_path, sizeof violations_path, "%s", setting("EMULATE_CUDA_VIOLATIONS"));
  const char *log_path = setting("EMULATE_CUDA_LOG");
  if (*log_path) log_file = open(log_path, O_WRONLY | O_APPEND | O_CLOEXEC);
  for (int i = 0; i < MAX_CARDS; i++) cards[i].index = i;
  on_exit(check_for_leaks, NULL);
}

int enter_call(const char *name) {
  current_call = name;
  return pthread_mutex_lock(&driver_lock);
}

void leave_call(int *unused) { pthread_mutex_unlock(&driver_lock); }

bool is_injected(Injection injection) {
  return injection_at[injection] && ++injection_counters[injection] == injection_at[injection];
}

// One write for each line, so that lines from several processes do not mix.
static void write_line(int file, const char *text) {
  struct iovec parts[] = {{(char *)text, strlen(text)}, {"\n", 1}};
  if (writev(file, parts, 2) != (ssize_t)parts[0].iov_len + 1) {
    perror("emulate-cuda: cannot write a report");
  }
}

void log_event(int card, const char *event, const char *fields, ...) {
  if (log_file < 0) return;
  char *members;
  va_list arguments;
  va_start(arguments, fields);
  if (vasprintf(&members, fields, arguments) < 0) abort();
  va_end(arguments);
  char card_text[16] = "null";
  if (card >= 0) snprintf(card_text, sizeof card_text, "%d", card);
  char *line;
  const char *format = "{\"pid\":%d,\"card\":%s,\"event\":\"%s\"%s}";
  if (asprintf(&line, format, pid, card_text, event, members) < 0) abort();
  write_line(log_file, line);
  free(line);
  free(members);
}

Status violation(int card, Status status, const char *format, ...) {
  char what[LINE_BYTES / 2];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(what, sizeof what, format, arguments);
  va_end(arguments);
  for (char *c = what; *c; c++) {  // It goes into a JSON string.
    if (*c == '"' || *c == '\\' || *c < ' ' || *c > '~') *c = '?';
  }
  log_event(card, "violation", ",\"call\":\"%s\",\"message\":\"%s\"", current_call, what);

  char line[LINE_BYTES];
  snprintf(line, sizeof line, "emulate-cuda: violation in %s: %s", current_call, what);
  write_line(STDERR_FILENO, line);
  int file = open(violations_path, O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file >= 0) {  // A process may outlive the launcher, which removes the file.
    write_line(file, line);
    close(file);
  }
  return status;
}
