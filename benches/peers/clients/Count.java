import java.time.Duration;
import java.util.ArrayList;
import java.util.Map;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteBufferDeserializer;

/** Count BROKERS TOPIC THREADS: reads a topic to its end, and prints its records and the bytes of their values. */
public final class Count {
    private static final AtomicLong RECORDS = new AtomicLong();
    private static final AtomicLong BYTES = new AtomicLong();

    public static void main(String[] arguments) throws InterruptedException {
        var threads = new Thread[Integer.parseInt(arguments[2])];
        for (int index = 0; index < threads.length; index++) {
            int share = index;
            threads[index] = new Thread(() -> read(arguments[0], arguments[1], share, threads.length));
            threads[index].start();
        }
        for (Thread thread : threads) {
            thread.join();
        }
        System.out.println(RECORDS + " " + BYTES);
    }

    private static void read(String brokers, String topic, int share, int shares) {
        Map<String, Object> settings = Map.of(
                "bootstrap.servers", brokers,
                "isolation.level", "read_committed",
                "max.poll.records", 10_000,
                "max.partition.fetch.bytes", 4 << 20,
                "fetch.max.wait.ms", 10,
                "receive.buffer.bytes", -1,
                "check.crcs", false,
                "enable.metrics.push", false);
        try (var consumer = new KafkaConsumer<>(settings, new ByteBufferDeserializer(), new ByteBufferDeserializer())) {
            var partitions = new ArrayList<TopicPartition>();
            for (int number = share; number < consumer.partitionsFor(topic).size(); number += shares) {
                partitions.add(new TopicPartition(topic, number));
            }
            if (partitions.isEmpty()) {
                return;
            }
            consumer.assign(partitions);
            consumer.seekToBeginning(partitions);
            long expected = consumer.endOffsets(partitions).values().stream().mapToLong(end -> end).sum();
            long records = 0;
            long bytes = 0;
            while (records < expected) {
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    records++;
                    bytes += record.value().remaining();
                }
            }
            RECORDS.addAndGet(records);
            BYTES.addAndGet(bytes);
        }
    }
}
