import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.ByteBuffer;

/** What the fold needs of a delivery. `cents` is the price of the items, or the amount paid or refunded. */
record Event(int version, long id, Type type, int day, long cents, long units, byte[] customer, byte[] currency) {
    enum Type { OrderPlaced, ItemAdded, OrderPaid, OrderRefunded, OrderShipped, OrderCancelled }

    static final Type[] TYPES = Type.values();
    static final byte[] NONE = {};
    static final byte[] DOLLARS = "USD".getBytes(UTF_8);

    static Event read(ByteBuffer from) {
        return new Event(from.getInt(), from.getLong(), TYPES[from.get()], from.getInt(), from.getLong(),
                from.getLong(), readText(from), readText(from));
    }

    int size() {
        return 37 + customer.length + currency.length;
    }

    ByteBuffer write(ByteBuffer to) {
        to.putInt(version).putLong(id).put((byte) type.ordinal()).putInt(day).putLong(cents).putLong(units);
        return writeText(writeText(to, customer), currency);
    }

    static byte[] readText(ByteBuffer from) {
        int length = from.getChar();
        byte[] text = length == 0 ? NONE : new byte[length];
        from.get(text);
        return text;
    }

    static ByteBuffer writeText(ByteBuffer to, byte[] text) {
        return to.putChar((char) text.length).put(text);
    }
}
