// Calls the functions of a shared library on behalf of another process, which may have another architecture.
// Each request on standard input names a function, of the library or of libc, that takes only integers and pointers.
// The result goes to standard output. A request with no name gets the library's handle.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

typedef int64_t Function(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);

int main(int count, char **arguments) {
    void *library = count == 2 ? dlopen(arguments[1], RTLD_NOW) : NULL;
    struct {
        char name[32];
        int64_t values[6];
    } request;
    while (library && fread(&request, sizeof request, 1, stdin)) {
        int64_t result = (int64_t)library, *values = request.values;
        if (request.name[0]) {
            Function *function = (Function *)dlsym(library, request.name);
            if (!function) break;
            result = function(values[0], values[1], values[2], values[3], values[4], values[5]);
        }
        fwrite(&result, sizeof result, 1, stdout);
        fflush(stdout);
    }
    const char *error = dlerror();
    if (error) fprintf(stderr, "%s\n", error);
    return error != NULL;
}
