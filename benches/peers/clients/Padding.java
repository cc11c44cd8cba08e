import static java.nio.charset.StandardCharsets.US_ASCII;

import java.nio.ByteBuffer;
import java.util.SplittableRandom;

/** Lengthens deliveries with a `note` in the payload: made-up words, some far more common than others, and ids. */
final class Padding {
    private static final String LETTERS = "eeeeeetttttaaaaooooiiiinnnnssshhhrrrddllcumwfgypbvk";
    private static final byte[] OPEN = "\"note\":\"".getBytes(US_ASCII);
    private static final byte[] CLOSE = "\"}}".getBytes(US_ASCII);

    private final int size;
    private final byte[] text;
    private int used;

    Padding(int size) {
        this.size = size;
        var random = new SplittableRandom(1);
        var words = new String[20_000];
        for (int rank = 0; rank < words.length; rank++) {
            var word = new StringBuilder();
            random.ints(random.nextInt(2, 10), 0, LETTERS.length()).forEach(at -> word.append(LETTERS.charAt(at)));
            words[rank] = word.toString();
        }
        // Far longer than a batch, so that no compressor sees the text come round again.
        var prose = new StringBuilder();
        while (prose.length() < 16 << 20) {
            String word = words[(int) Math.pow(words.length, random.nextDouble())];
            prose.append(random.nextInt(25) == 0 ? Long.toHexString(random.nextLong()) : word).append(' ');
        }
        text = prose.toString().getBytes(US_ASCII);
    }

    /** The payload must be the value's last member. */
    byte[] pad(byte[] value) {
        int kept = value.length - 2;
        if (kept + 1 + OPEN.length + CLOSE.length > size) {
            return value;
        }
        var to = ByteBuffer.allocate(size).put(value, 0, kept).put((byte) (value[kept - 1] == '{' ? ' ' : ','));
        int length = to.put(OPEN).remaining() - CLOSE.length;
        int start = used + length > text.length ? 0 : used;
        used = start + length;
        return to.put(text, start, length).put(CLOSE).array();
    }
}
