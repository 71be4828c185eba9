// A tuner plugin of version VERSION, whose functions are those of choice_test.cc.
#define JOIN(stem, version) stem##version
#define SYMBOL(version) JOIN(ncclTunerPlugin_v, version)

// Weak, as the linker does not see the test.
__attribute__((weak)) void FillTestTuner(int version, void** functions);

__attribute__((visibility("default"))) struct {
  const char* name;
  void* functions[4];
} SYMBOL(VERSION) = {"test", {0}};

__attribute__((constructor)) static void Fill(void) {
  FillTestTuner(VERSION, SYMBOL(VERSION).functions);
}
