import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.Socket;
import java.net.StandardSocketOptions;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.util.Arrays;
import java.util.Random;

/** A selector's echo server and a blocking client that checks it: server|client ADDRESS PORT. */
public class Echo {
  public static void main(String[] args) throws IOException {
    var address = new InetSocketAddress(args[1], Integer.parseInt(args[2]));
    if (args[0].equals("server")) {
      serve(address);
    } else {
      check(address);
    }
  }

  static void serve(InetSocketAddress address) throws IOException {
    var selector = Selector.open();
    var listener = ServerSocketChannel.open().bind(address);
    listener.configureBlocking(false).register(selector, SelectionKey.OP_ACCEPT);
    while (true) {
      selector.select();
      for (var key : selector.selectedKeys()) {
        if (key.isAcceptable()) {
          listener.accept().setOption(StandardSocketOptions.TCP_NODELAY, true)
              .configureBlocking(false)
              .register(selector, SelectionKey.OP_READ, ByteBuffer.allocate(1 << 16));
        } else {
          echo(key);
        }
      }
      selector.selectedKeys().clear();
    }
  }

  static void echo(SelectionKey key) throws IOException {
    var channel = (SocketChannel) key.channel();
    var buffer = (ByteBuffer) key.attachment();
    if (key.isReadable() && channel.read(buffer) < 0) {
      channel.close();
      return;
    }
    channel.write(buffer.flip());
    key.interestOps(buffer.hasRemaining() ? SelectionKey.OP_WRITE : SelectionKey.OP_READ);
    buffer.compact();
  }

  static void check(InetSocketAddress address) throws IOException {
    var random = new Random(1);
    try (var socket = new Socket(address.getAddress(), address.getPort())) {
      socket.setTcpNoDelay(true);
      for (int round = 0; round < 4000; round++) {
        var message = new byte[1 + random.nextInt(5000)];
        random.nextBytes(message);
        socket.getOutputStream().write(message);
        if (!Arrays.equals(message, socket.getInputStream().readNBytes(message.length))) {
          throw new AssertionError("wrong echo in round " + round);
        }
      }
      socket.shutdownOutput();
      if (socket.getInputStream().read() != -1) {
        throw new AssertionError("more bytes than were sent");
      }
    }
    System.out.println("verified");
  }
}
