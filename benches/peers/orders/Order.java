import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Collections;
import java.util.Comparator;

/**
 * A row of order_summary as one array of bytes, which is changed in place and so needs no serializer.
 *
 * <p>It holds the numbers, the texts, the applied ids, some free room, and at its end the parked events.
 */
final class Order {
    /** Hears of each payment and refund that is applied. */
    interface Finance {
        void add(int day, long gross, long refunds);
    }

    static final int TOTAL_CENTS = 0;
    static final int ITEM_COUNT = 8;
    static final int PAID_CENTS = 16;
    private static final int VERSION = 24;
    private static final int PARKED_BYTES = 28;
    private static final int FIRST_PARKED = 32;
    private static final int TEXT_BYTES = 36;
    private static final int STATUS = 38;
    private static final int TEXTS = 39;

    private ByteBuffer bytes;

    /** Null is an order that has had no delivery. */
    Order(byte[] state) {
        bytes = ByteBuffer.wrap(state == null ? new byte[120] : state);
        if (state == null) {
            bytes.putInt(FIRST_PARKED, Integer.MAX_VALUE);
        }
    }

    byte[] state() {
        return bytes.array();
    }

    int version() {
        return bytes.getInt(VERSION);
    }

    long get(int column) {
        return bytes.getLong(column);
    }

    /** Whether the state changed. */
    boolean deliver(Event event, Finance finance) {
        if (event.version() <= version()) {
            return false;
        }
        offer(event, finance);
        if (bytes.getInt(FIRST_PARKED) <= version() + 1) {
            release(finance);
        }
        return true;
    }

    private void offer(Event event, Finance finance) {
        if (event.version() == version() + 1) {
            apply(event, finance);
        } else if (event.version() > version()) {
            reserve(event.size());
            bytes.putInt(FIRST_PARKED, Math.min(bytes.getInt(FIRST_PARKED), event.version()));
            bytes.putInt(PARKED_BYTES, bytes.getInt(PARKED_BYTES) + event.size());
            event.write(bytes.position(parkedStart()));
        }
    }

    private void release(Finance finance) {
        var waiting = new ArrayList<Event>();
        for (bytes.position(parkedStart()); bytes.hasRemaining(); ) {
            waiting.add(Event.read(bytes));
        }
        bytes.putInt(PARKED_BYTES, 0).putInt(FIRST_PARKED, Integer.MAX_VALUE);
        // The latest lies first, and among rivals the earliest must win.
        Collections.reverse(waiting);
        waiting.sort(Comparator.comparingInt(Event::version));
        for (Event event : waiting) {
            offer(event, finance);
        }
    }

    private void apply(Event event, Finance finance) {
        boolean repeated = false;
        for (int at = idsStart(), end = idsEnd(); at < end && !repeated; at += 8) {
            repeated = bytes.getLong(at) == event.id();
        }
        reserve(8);
        bytes.putLong(idsEnd(), event.id()).putInt(VERSION, event.version());
        if (!repeated) {
            fold(event, finance);
        }
    }

    private void fold(Event event, Finance finance) {
        switch (event.type()) {
            case OrderPlaced -> {
                setTexts(event.customer(), event.currency());
                bytes.putLong(TOTAL_CENTS, event.cents()).putLong(ITEM_COUNT, event.units());
            }
            case ItemAdded -> {
                add(TOTAL_CENTS, event.cents());
                add(ITEM_COUNT, event.units());
            }
            case OrderPaid -> {
                add(PAID_CENTS, event.cents());
                finance.add(event.day(), event.cents(), 0);
            }
            case OrderRefunded -> {
                add(PAID_CENTS, -event.cents());
                finance.add(event.day(), 0, event.cents());
            }
            default -> {}
        }
        if (event.type() != Event.Type.ItemAdded) {
            bytes.put(STATUS, (byte) event.type().ordinal());
        }
    }

    private void add(int column, long amount) {
        bytes.putLong(column, Math.addExact(get(column), amount));
    }

    private void setTexts(byte[] customer, byte[] currency) {
        int length = 4 + customer.length + currency.length;
        reserve(length);
        System.arraycopy(state(), idsStart(), state(), TEXTS + length, 8 * version());
        Event.writeText(Event.writeText(bytes.putChar(TEXT_BYTES, (char) length).position(TEXTS), customer), currency);
    }

    private void reserve(int room) {
        if (parkedStart() - idsEnd() < room) {
            int parked = bytes.getInt(PARKED_BYTES);
            int size = bytes.capacity() + Math.max(room, bytes.capacity() / 2);
            ByteBuffer larger = ByteBuffer.allocate(size).put(0, bytes, 0, idsEnd());
            bytes = larger.put(size - parked, bytes, parkedStart(), parked);
        }
    }

    private int idsStart() {
        return TEXTS + bytes.getChar(TEXT_BYTES);
    }

    private int idsEnd() {
        return idsStart() + 8 * version();
    }

    private int parkedStart() {
        return bytes.capacity() - bytes.getInt(PARKED_BYTES);
    }
}
