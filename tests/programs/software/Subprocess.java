import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;

/** An echo server that starts a subprocess for each "!": Subprocess.java server ADDRESS PORT. */
public class Subprocess {
    public static void main(String[] arguments) throws Exception {
        InetAddress address = InetAddress.getByName(arguments[1]);
        ServerSocket listener = new ServerSocket(Integer.parseInt(arguments[2]), 8, address);
        byte[] buffer = new byte[1 << 16];
        while (true) {
            try (Socket connection = listener.accept()) {
                for (int count; (count = connection.getInputStream().read(buffer)) > 0; ) {
                    if (buffer[0] == '!') {
                        System.out.println("status " + new ProcessBuilder("true").start().waitFor());
                    }
                    connection.getOutputStream().write(buffer, 0, count);
                }
            }
        }
    }
}
