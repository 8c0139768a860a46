// Plays raw float32 samples through the pedal that pedal.py trains, from stdin to stdout.
#include <stdio.h>
#include <stdlib.h>

#include "pedal.h"

int main(void) {
  void *workspace = aligned_alloc(64, pedal_workspace_bytes());  // once, before the sound starts
  float dry[64] = {0}, wet[64], state[2][16] = {0};
  for (size_t count; (count = fread(dry, sizeof(float), 64, stdin)) > 0;) {
    const int code = pedal(dry, state[0], wet, workspace);  // safe in an audio callback
    if (code != 0) {
      fprintf(stderr, "%s\n", pedal_message(code));
      return 1;
    }
    fwrite(wet, sizeof(float), count, stdout);
  }
  free(workspace);
  return 0;
}
