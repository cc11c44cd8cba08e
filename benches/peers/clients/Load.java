import java.io.IOException;
import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Load BROKERS TOPIC FILE COUNT SIZE: sends a file's first deliveries at full speed, padded to SIZE unless it is 0. */
public final class Load {
    public static void main(String[] arguments) throws IOException {
        int size = Integer.parseInt(arguments[4]);
        Padding padding = size == 0 ? null : new Padding(size);
        try (var lines = new Lines(arguments[2]); var producer = producer(arguments[0], "lz4", 512 << 10, 1000)) {
            for (long left = Long.parseLong(arguments[3]); left > 0; left--) {
                byte[] key = lines.key();
                byte[] value = padding == null ? lines.value() : padding.pad(lines.value());
                producer.send(new ProducerRecord<>(arguments[1], key, value), Load::check);
            }
        }
    }

    static KafkaProducer<byte[], byte[]> producer(String brokers, String compression, int batch, int linger) {
        Map<String, Object> settings = Map.of(
                "bootstrap.servers", brokers,
                "compression.type", compression,
                "batch.size", batch,
                "linger.ms", linger,
                "send.buffer.bytes", -1,
                "enable.metrics.push", false);
        return new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
    }

    static void check(RecordMetadata record, Exception error) {
        if (error != null) {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }
}
