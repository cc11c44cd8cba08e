import java.io.EOFException;
import java.io.FileInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.util.Arrays;

/** Reads a file of deliveries, each a key, a tab, a value and a newline. */
final class Lines implements AutoCloseable {
    private final InputStream file;
    private final byte[] buffer = new byte[1 << 18];
    private int start;
    private int end;

    Lines(String path) throws IOException {
        file = new FileInputStream(path);
    }

    byte[] key() throws IOException {
        return until('\t');
    }

    byte[] value() throws IOException {
        return until('\n');
    }

    private byte[] until(char mark) throws IOException {
        while (true) {
            for (int at = start; at < end; at++) {
                if (buffer[at] == mark) {
                    byte[] piece = Arrays.copyOfRange(buffer, start, at);
                    start = at + 1;
                    return piece;
                }
            }
            System.arraycopy(buffer, start, buffer, 0, end - start);
            end -= start;
            start = 0;
            int read = file.read(buffer, end, buffer.length - end);
            if (read <= 0) {
                throw new EOFException("too few deliveries, or one that is too long");
            }
            end += read;
        }
    }

    @Override
    public void close() throws IOException {
        file.close();
    }
}
