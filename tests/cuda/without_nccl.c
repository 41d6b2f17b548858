/* A C program that has loaded no NCCL: the library loads, and refuses in words. */

#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <symfuse.h>

int main(void) {
  symfuseConfig_t config = SYMFUSE_CONFIG_INITIALIZER;
  symfuseComm_t comm = NULL;
  assert(symfuseGetVersion() == SYMFUSE_VERSION_CODE);
  assert(symfuseCommCreate(&comm, NULL, &config) == symfuseInvalidArgument);
  assert(strstr(symfuseGetLastError(), "`nccl` is null"));
  /* It is not read, as there is no NCCL to ask. */
  assert(symfuseCommCreate(&comm, (ncclComm_t)&config, &config) == symfuseSystemError && !comm);
  puts(symfuseGetLastError());
  return 0;
}
