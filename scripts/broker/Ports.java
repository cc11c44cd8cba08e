import java.io.IOException;
import java.net.BindException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.util.Random;
import java.util.stream.Collectors;

/** Prints COUNT free ports. They are below the ephemeral range, so no client takes one while the broker is down. */
public final class Ports {
    public static void main(String[] arguments) {
        var free = new Random().ints(10_000, 20_000).distinct().filter(Ports::isFree);
        var chosen = free.limit(Integer.parseInt(arguments[0])).mapToObj(Integer::toString);
        System.out.println(chosen.collect(Collectors.joining(" ")));
    }

    private static boolean isFree(int port) {
        try {
            new ServerSocket(port, 1, InetAddress.getByName("127.0.0.1")).close();
            return true;
        } catch (BindException taken) {
            return false;
        } catch (IOException error) {
            throw new IllegalStateException(error);
        }
    }
}
