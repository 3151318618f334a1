/** The JVM turns each of these faults into an exception. */
public class Faults {
  static int[] missing;

  static void run() {
    for (int round = 0; round < 1000; round++) {
      try {
        missing[0]++;
      } catch (NullPointerException expected) {
        continue;
      }
    }
  }
}
