import java.net.URI;
import org.flywaydb.core.Flyway;

/** `flyway-migrate URL FOLDER` runs Flyway's own library. Its command line would bring every vendor's driver. */
public class Migrate {
    public static void main(String[] arguments) throws Exception {
        URI url = new URI(arguments[0]);
        Flyway.configure().envVars().dataSource(Login.jdbc(url.getScheme(), url), null, null)
            .locations("filesystem:" + arguments[1]).load().migrate();
    }
}
