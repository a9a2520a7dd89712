// One of NVIDIA's libraries, which must not be the one that answers.
int cudaRuntimeGetVersion(int *version) { return *version = -1; }
int cudaUnheardOf(void) { return -1; }
