import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.time.Duration;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.jdbc.datasource.DataSourceTransactionManager;
import org.springframework.jdbc.datasource.DriverManagerDataSource;
import org.springframework.transaction.support.TransactionSynchronization;
import org.springframework.transaction.support.TransactionSynchronizationManager;
import org.springframework.transaction.support.TransactionTemplate;

/**
 * Approves one round of a claim by a job row: Approve CLAIM ROUND REVIEWER.
 * Reads JDBC_URL, ASSENT_URL and ASSENT_TOKEN.
 */
public final class Approve {
    private static final HttpClient HTTP =
            HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

    private Approve() {}

    /**
     * Inserts the job row that approves {@code round} of {@code claim}. Call it inside the
     * application's own transaction, such as a {@code @Transactional} method.
     */
    static void approve(JdbcTemplate jdbc, long claim, int round, String reviewer) {
        jdbc.update(
                "INSERT INTO example_job (type, data, context, ordering_key) VALUES (?, ?, ?, ?)",
                "approve-claim",
                "{\"claim\": " + claim + ", \"round\": " + round + "}",
                reviewer,
                Long.toString(claim));
        TransactionSynchronizationManager.registerSynchronization(new TransactionSynchronization() {
            @Override
            public void afterCommit() {
                requestScan();
            }
        });
    }

    /** Asks Assent to scan the job table now. Never throws: the periodic scan finds the row anyway. */
    private static void requestScan() {
        var request = HttpRequest.newBuilder(URI.create(System.getenv("ASSENT_URL") + "/v1/jobs/expenses/kick"))
                .header("Authorization", "Bearer " + System.getenv("ASSENT_TOKEN"))
                .timeout(Duration.ofSeconds(10))
                .POST(HttpRequest.BodyPublishers.noBody())
                .build();
        try {
            int status = HTTP.send(request, HttpResponse.BodyHandlers.discarding()).statusCode();
            if (status != 200) {
                System.err.println("the scan request returned HTTP " + status);
            }
        } catch (IOException error) {
            System.err.println("the scan request failed: " + error);
        } catch (InterruptedException interrupted) {
            Thread.currentThread().interrupt();
        }
    }

    public static void main(String[] args) {
        var database = new DriverManagerDataSource(System.getenv("JDBC_URL"));
        new TransactionTemplate(new DataSourceTransactionManager(database)).executeWithoutResult(status ->
                approve(new JdbcTemplate(database), Long.parseLong(args[0]), Integer.parseInt(args[1]), args[2]));
    }
}
