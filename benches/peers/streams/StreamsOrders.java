import java.nio.ByteBuffer;
import java.util.Properties;
import java.util.concurrent.atomic.LongAdder;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.StoreBuilder;
import org.apache.kafka.streams.state.Stores;

/**
 * The orders pipeline in Kafka Streams: StreamsOrders BROKERS TOPIC DELIVERIES THREADS FOLDER APPLICATION ORDERS
 *
 * <p>Nothing is repartitioned: each task keeps its share of finance_daily, and a reader adds the shares.
 */
public final class StreamsOrders implements Processor<byte[], byte[], Void, Void> {
    private static final LongAdder DELIVERED = new LongAdder();
    private static final Totals ALL = new Totals();

    private final Totals totals = new Totals();
    private final Order.Finance finance = this::book;
    private KeyValueStore<byte[], byte[]> orders;
    private KeyValueStore<Integer, byte[]> days;

    public static void main(String[] arguments) throws InterruptedException {
        var bytes = Serdes.ByteArray();
        Topology topology = new Topology()
                .addSource("deliveries", bytes.deserializer(), bytes.deserializer(), arguments[1])
                .addProcessor("fold", StreamsOrders::new, "deliveries")
                .addStateStore(store("orders", bytes, Integer.parseInt(arguments[6])), "fold")
                .addStateStore(store("days", Serdes.Integer(), 10_000), "fold");
        long deliveries = Long.parseLong(arguments[2]);
        try (var streams = new KafkaStreams(topology, settings(arguments))) {
            streams.setUncaughtExceptionHandler(error -> {
                error.printStackTrace();
                Runtime.getRuntime().halt(1);
                return null;
            });
            streams.start();
            while (DELIVERED.sum() < deliveries) {
                Thread.sleep(10);
            }
        }
        System.out.println(ALL);
    }

    /** An LRU map with room for every key is a hash table, where the usual in-memory store is a tree. */
    private static <K> StoreBuilder<KeyValueStore<K, byte[]>> store(String name, Serde<K> keys, int most) {
        var table = Stores.lruMap(name, most);
        return Stores.keyValueStoreBuilder(table, keys, Serdes.ByteArray()).withCachingEnabled();
    }

    private static Properties settings(String[] arguments) {
        var settings = new Properties();
        settings.put("bootstrap.servers", arguments[0]);
        settings.put("num.stream.threads", arguments[3]);
        settings.put("state.dir", arguments[4]);
        settings.put("application.id", arguments[5]);
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("commit.interval.ms", 10_000);
        settings.put("producer.transaction.timeout.ms", 12_000);
        settings.put("statestore.cache.max.bytes", 32 << 20);
        settings.put("buffered.records.per.partition", 2_000);
        settings.put("poll.ms", 10);
        settings.put("consumer.max.poll.records", 1_000);
        settings.put("consumer.receive.buffer.bytes", -1);
        settings.put("consumer.check.crcs", false);
        // The first thread to join learns of the second from a heartbeat.
        settings.put("consumer.heartbeat.interval.ms", 100);
        settings.put("producer.batch.size", 256 << 10);
        settings.put("producer.compression.type", "lz4");
        settings.put("producer.send.buffer.bytes", -1);
        settings.put("producer.retry.backoff.ms", 10);
        settings.put("enable.metrics.push", false);
        return settings;
    }

    @Override
    public void init(ProcessorContext<Void, Void> context) {
        orders = context.getStateStore("orders");
        days = context.getStateStore("days");
    }

    @Override
    public void process(Record<byte[], byte[]> record) {
        byte[] state = totals.deliver(orders.get(record.key()), EventParser.parse(record.value()), finance);
        if (state != null) {
            orders.put(record.key(), state);
        }
        DELIVERED.increment();
    }

    private void book(int day, long gross, long refunds) {
        byte[] stored = days.get(day);
        var sums = ByteBuffer.wrap(stored == null ? new byte[16] : stored);
        days.put(day, sums.putLong(0, sums.getLong(0) + gross).putLong(8, sums.getLong(8) + refunds).array());
        totals.addDay(day, gross, refunds);
    }

    @Override
    public void close() {
        ALL.add(totals);
    }
}
