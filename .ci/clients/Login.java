import com.mongodb.client.MongoClients;
import com.rabbitmq.client.ConnectionFactory;
import java.net.URI;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;
import org.bson.Document;
import redis.clients.jedis.Jedis;

/** `login-java TYPE URL` logs in with Java's drivers. Each leaves its name on the server, for tests/clients. */
public class Login {
    public static void main(String[] arguments) throws Exception {
        URI url = new URI(arguments[1]);
        switch (arguments[0]) {
            case "postgres" -> insert("pgjdbc", "postgresql", url);
            case "mysql" -> {
                insert("mariadb-java", "mariadb", url);
                insert("connector-j", "mysql", url);
            }
            case "redis" -> new Jedis(url).sadd("visits", "jedis");
            case "mongodb" -> MongoClients.create(arguments[1]).getDatabase(url.getPath().substring(1))
                .getCollection("visits").insertOne(new Document("_id", "mongo-java"));
            case "rabbitmq" -> {
                var factory = new ConnectionFactory();
                factory.setUri(url);
                factory.newConnection().createChannel().queueDeclare("amqp-client", true, false, false, null);
            }
            case "kafka" -> {
                Map<String, Object> settings = Map.of("bootstrap.servers", url.getAuthority());
                new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())
                    .send(new ProducerRecord<>(System.getenv("TOPIC"), "kafka-clients")).get();
            }
        }
        System.exit(0);
    }

    static String jdbc(String scheme, URI url) {
        String login = "?user=" + url.getRawUserInfo().replaceFirst(":", "&password=");
        return "jdbc:" + scheme + "://" + url.getHost() + ":" + url.getPort() + url.getPath() + login;
    }

    static void insert(String name, String scheme, URI url) throws SQLException {
        DriverManager.getConnection(jdbc(scheme, url)).createStatement()
            .execute("insert into visits values ('" + name + "')");
    }
}
