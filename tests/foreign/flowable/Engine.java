package assent.flowable;

import java.lang.reflect.Type;
import java.util.Map;
import org.flowable.rest.service.api.runtime.task.TaskActionRequest;
import org.flowable.spring.SpringProcessEngineConfiguration;
import org.flowable.spring.boot.EngineConfigurationConfigurer;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.annotation.Bean;
import org.springframework.core.MethodParameter;
import org.springframework.http.HttpInputMessage;
import org.springframework.http.converter.HttpMessageConverter;
import org.springframework.web.bind.annotation.ControllerAdvice;
import org.springframework.web.servlet.mvc.method.annotation.RequestBodyAdviceAdapter;

/** Flowable's process engine and REST API, on an in-memory database. Prints the API's URL. */
@SpringBootApplication(proxyBeanMethods = false)
public final class Engine {
    private Engine() {}

    public static void main(String[] arguments) {
        var application = new SpringApplication(Engine.class);
        application.setDefaultProperties(Map.of(
                "server.address", "127.0.0.1",
                "server.port", "0",
                "spring.main.banner-mode", "off",
                "logging.level.root", "warn"));

        // Logs go to standard error, so that the URL is the first line of the output.
        var output = System.out;
        System.setOut(System.err);
        var port = application.run(arguments).getEnvironment().getProperty("local.server.port");
        output.println("http://127.0.0.1:" + port + "/process-api");
    }

    @Bean
    static EngineConfigurationConfigurer<SpringProcessEngineConfiguration> enableHistoryLevels() {
        return configuration -> configuration.setEnableProcessDefinitionHistoryLevel(true);
    }

    /**
     * If a completion has a variable named {@code ignoreScope}, sets all of its variables on the
     * process, as Flowable 6.5 and older always do.
     */
    @ControllerAdvice
    static final class ScopeRemover extends RequestBodyAdviceAdapter {
        @Override
        public boolean supports(
                MethodParameter parameter, Type type, Class<? extends HttpMessageConverter<?>> converter) {
            return type == TaskActionRequest.class;
        }

        @Override
        public Object afterBodyRead(Object body, HttpInputMessage message, MethodParameter parameter,
                Type type, Class<? extends HttpMessageConverter<?>> converter) {
            var variables = ((TaskActionRequest) body).getVariables();
            if (variables != null
                    && variables.stream().anyMatch(variable -> variable.getName().equals("ignoreScope"))) {
                variables.forEach(variable -> variable.setVariableScope(null));
            }
            return body;
        }
    }
}
