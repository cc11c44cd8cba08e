import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import kafka.server.KafkaConfig;
import kafka.server.KafkaRaftServer;
import kafka.tools.StorageTool;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.common.utils.Time;
import org.apache.kafka.common.utils.Utils;

/** Broker DIR ADDRESS: formats DIR if it is new, runs Kafka, and creates DIR/ready once ADDRESS answers. */
public final class Broker {
    private static final String USER = "=[name=foldline,password=foldline-dummy]";

    public static void main(String[] arguments) {
        try {
            run(Path.of(arguments[0]), arguments[1]);
        } catch (Throwable error) {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    private static void run(Path folder, String address) throws Exception {
        String settings = folder.resolve("server.properties").toString();
        if (!Files.exists(folder.resolve("data/meta.properties"))) {
            String[] format = {
                "format", "--config", settings, "--cluster-id=" + Uuid.randomUuid(),
                "--add-scram", "SCRAM-SHA-256" + USER, "--add-scram", "SCRAM-SHA-512" + USER,
            };
            if (StorageTool.execute(format, System.out) != 0) {
                throw new IllegalStateException("cannot format " + folder);
            }
        }
        var server = new KafkaRaftServer(KafkaConfig.fromProps(Utils.loadProps(settings), false), Time.SYSTEM);
        server.startup();
        Runtime.getRuntime().addShutdownHook(new Thread(server::shutdown));
        try (Admin admin = Admin.create(Map.of("bootstrap.servers", address))) {
            while (admin.describeCluster().nodes().get().isEmpty()) {
                Thread.sleep(20);
            }
        }
        Files.createFile(folder.resolve("ready"));
        server.awaitShutdown();
    }
}
