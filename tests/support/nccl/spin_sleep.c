/* NCCL busy-waits on sockets that are not ready. Many ranks on a few cores would starve each other, so these
 * replacements sleep instead.
 */
#include <errno.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

int spin_sleep_us = 500;

static ssize_t sleep_if_not_ready(ssize_t result) {
  if (result < 0 && errno == EAGAIN && spin_sleep_us) {
    usleep(spin_sleep_us);
    errno = EAGAIN;
  }
  return result;
}

int sleeping_accept(int fd, struct sockaddr *peer, socklen_t *size) { return sleep_if_not_ready(accept(fd, peer, size)); }
ssize_t sleeping_recv(int fd, void *data, size_t size, int flags) { return sleep_if_not_ready(recv(fd, data, size, flags)); }
ssize_t sleeping_send(int fd, void *data, size_t size, int flags) { return sleep_if_not_ready(send(fd, data, size, flags)); }
int sleeping_sched_yield(void) { return spin_sleep_us ? usleep(spin_sleep_us) : sched_yield(); }
