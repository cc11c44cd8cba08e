import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;

/** A row of order_summary with its applied ids and parked events. Between deliveries it is one array of bytes. */
final class Order {
    /** Hears of each payment and refund that is applied. */
    interface Finance {
        void add(int day, long gross, long refunds) throws Exception;
    }

    int version;
    long totalCents;
    long itemCount;
    long paidCents;
    private byte status;
    private byte[] customer = Event.NONE;
    private byte[] currency = Event.NONE;
    private long[] ids;
    private int firstParked = Integer.MAX_VALUE;
    private byte[] parked = Event.NONE;

    /** Null is an order that has had no delivery. */
    Order(byte[] state) {
        if (state == null) {
            ids = new long[1];
            return;
        }
        ByteBuffer from = ByteBuffer.wrap(state);
        version = from.getInt();
        totalCents = from.getLong();
        itemCount = from.getLong();
        paidCents = from.getLong();
        status = from.get();
        customer = Event.readText(from);
        currency = Event.readText(from);
        ids = new long[version + 1];
        for (int at = 0; at < version; at++) {
            ids[at] = from.getLong();
        }
        firstParked = from.getInt();
        if (from.hasRemaining()) {
            parked = Arrays.copyOfRange(state, from.position(), state.length);
        }
    }

    byte[] state() {
        ByteBuffer to = ByteBuffer.allocate(37 + customer.length + currency.length + 8 * version + parked.length);
        to.putInt(version).putLong(totalCents).putLong(itemCount).putLong(paidCents).put(status);
        Event.writeText(Event.writeText(to, customer), currency);
        for (int at = 0; at < version; at++) {
            to.putLong(ids[at]);
        }
        return to.putInt(firstParked).put(parked).array();
    }

    /** Whether the state changed. */
    boolean deliver(Event event, Finance finance) throws Exception {
        if (event.version() <= version) {
            return false;
        }
        if (event.version() > version + 1) {
            park(event);
            return true;
        }
        apply(event, finance);
        if (firstParked <= version + 1) {
            release(finance);
        }
        return true;
    }

    private void park(Event event) {
        firstParked = Math.min(firstParked, event.version());
        parked = event.write(ByteBuffer.allocate(parked.length + event.size()).put(parked)).array();
    }

    private void release(Finance finance) throws Exception {
        var waiting = new ArrayList<Event>();
        for (ByteBuffer from = ByteBuffer.wrap(parked); from.hasRemaining(); ) {
            waiting.add(Event.read(from));
        }
        waiting.sort(Comparator.comparingInt(Event::version));
        ByteBuffer kept = ByteBuffer.allocate(parked.length);
        firstParked = Integer.MAX_VALUE;
        for (Event event : waiting) {
            if (event.version() == version + 1) {
                apply(event, finance);
            } else if (event.version() > version) {
                firstParked = Math.min(firstParked, event.version());
                event.write(kept);
            }
        }
        parked = Arrays.copyOf(kept.array(), kept.position());
    }

    private void apply(Event event, Finance finance) throws Exception {
        boolean repeated = false;
        for (int at = 0; at < version && !repeated; at++) {
            repeated = ids[at] == event.id();
        }
        if (version == ids.length) {
            ids = Arrays.copyOf(ids, 2 * version);
        }
        ids[version++] = event.id();
        if (!repeated) {
            fold(event, finance);
        }
    }

    private void fold(Event event, Finance finance) throws Exception {
        switch (event.type()) {
            case OrderPlaced -> {
                customer = event.customer();
                currency = event.currency();
                totalCents = event.cents();
                itemCount = event.units();
            }
            case ItemAdded -> {
                totalCents = Math.addExact(totalCents, event.cents());
                itemCount = Math.addExact(itemCount, event.units());
            }
            case OrderPaid -> {
                paidCents = Math.addExact(paidCents, event.cents());
                finance.add(event.day(), event.cents(), 0);
            }
            case OrderRefunded -> {
                paidCents = Math.subtractExact(paidCents, event.cents());
                finance.add(event.day(), 0, event.cents());
            }
            default -> {}
        }
        if (event.type() != Event.Type.ItemAdded) {
            status = (byte) event.type().ordinal();
        }
    }
}
