// libjsig must keep the JVM's handler of SIGSEGV in front of the program's, and pass on the faults that are not Java's.
#include <jni.h>
#include <signal.h>

#include "../pair.h"

static volatile int is_own_fault;

static void on_fault(int signal) { _exit(is_own_fault ? 0 : signal); }

int main(int count, char **arguments) {
  JavaVM *machine;
  JNIEnv *java;
  JavaVMOption options[] = {{"-Djava.class.path=.", NULL}, {"-XX:-UsePerfData", NULL}};
  struct sigaction action = {.sa_handler = on_fault};
  int ends[2], connects = count > 1 && arguments[1];
  if (connects) open_pair(socket, &LIBC, ends);
  CHECK(JNI_CreateJavaVM(&machine, (void **)&java, &(JavaVMInitArgs){JNI_VERSION_1_8, 2, options, 0}) == 0);
  CHECK(sigaction(SIGSEGV, &action, NULL) == 0 && sigaction(SIGSEGV, NULL, &action) == 0);
  CHECK(action.sa_handler == on_fault);
  if (connects) exchange(&LIBC, ends), close_pair(&LIBC, ends);
  jclass class = (*java)->FindClass(java, "Faults");
  (*java)->CallStaticVoidMethod(java, class, (*java)->GetStaticMethodID(java, class, "run", "()V"));
  is_own_fault = 1;
  return *(volatile int *)(long)count + 1;
}
