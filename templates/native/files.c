/* The bundle's files: their sizes, their hashes, and whether they change while they are in use. */
#include <sys/mman.h>

#include "model.h"

#define HASHED_AT_ONCE (1 << 18) /* bytes */
#define WATCH_INTERVAL_S 1.0

bool path_of(const qplan_model *model, const File *file, char path[PATH_MAX]) {
    return format_path(path, "%s/%s", model->folder, file->name);
}

static bool unreadable(const char *path) {
    return fail("%s: %s; copy the bundle again", path, strerror(errno));
}

static bool same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

static bool same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool same_content(const struct stat *a, const struct stat *b) {
    return a->st_size == b->st_size && same_time(a->st_mtim, b->st_mtim);
}

bool check_sizes(qplan_model *model) {
    char path[PATH_MAX];
    EACH(file, model->files) {
        if (!path_of(model, file, path)) return false;
        if (!stat_at(AT_FDCWD, path, 0, &file->stamp) || !S_ISREG(file->stamp.st_mode))
            return fail("%s: it is missing; copy the whole bundle again", path);
        if (file->stamp.st_size != file->bytes)
            return fail("%s: it has %jd bytes, and the manifest says %" PRId64 "; copy it again", path,
                        (intmax_t)file->stamp.st_size, file->bytes);
    }
    return true;
}

/* It is read and not mapped, so that a failing disk gives an error and no signal. */
static bool check_hash(const qplan_model *model, const File *file, char *block) {
    char path[PATH_MAX];
    if (!path_of(model, file, path)) return false;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return unreadable(path);
    Sha256 hash = sha256_start();
    ssize_t got;
    while ((got = read(descriptor, block, HASHED_AT_ONCE)) > 0 || (got < 0 && errno == EINTR))
        sha256_add(&hash, block, got < 0 ? 0 : got);
    bool ok = !got || unreadable(path);
    close(descriptor);
    Digest digest = sha256_end(&hash);
    DigestText found = digest_text(&digest);
    return ok && (!strcmp(found.text, file->sha256) ||
                  fail("%s: its SHA-256 is %s, and the manifest says %s; copy it again", path, found.text,
                       file->sha256));
}

bool check_hashes(const qplan_model *model) {
    Heap heap = NULL;
    char *block = take(&heap, HASHED_AT_ONCE, 1);
    bool ok = block;
    EACH(file, model->files) ok = ok && check_hash(model, file, block);
    release(&heap);
    return ok;
}

/* Whether what has been loaded is what was checked. */
bool check_unchanged(const qplan_model *model) {
    char path[PATH_MAX];
    struct stat now;
    EACH(file, model->files) {
        if (!path_of(model, file, path)) return false;
        if (!stat_at(AT_FDCWD, path, 0, &now) || !same_file(&now, &file->stamp) ||
            !same_content(&now, &file->stamp))
            return fail("%s: it changed while it was read; start again", path);
    }
    return true;
}

/* A mapping outlives a file that is renamed or replaced, but shows what is written into it. */
bool watch_weights(qplan_model *model) {
    char path[PATH_MAX];
    struct stat now;
    if (now_s() - model->watched_s < WATCH_INTERVAL_S) return true;
    EACH(file, model->files) {
        if (file->mapped && path_of(model, file, path) && stat_at(AT_FDCWD, path, 0, &now) &&
            same_file(&now, &file->stamp) && !same_content(&now, &file->stamp))
            return fail("%s: it was overwritten while in use; start again, and update a bundle by renaming",
                        path);
    }
    model->watched_s = now_s();
    return true;
}

/* Stages that share a weight share its mapping. */
void *map_file(const qplan_model *model, File *file) {
    char path[PATH_MAX];
    if (file->mapped || !path_of(model, file, path)) return file->mapped;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    void *mapped =
        descriptor < 0 ? MAP_FAILED : mmap(NULL, file->bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (mapped == MAP_FAILED) {
        fail("%s: it cannot be mapped: %s; check its permissions and the memory limit", path,
             strerror(errno));
    } else {
        madvise(mapped, file->bytes, MADV_HUGEPAGE); /* or what is read from disk comes in small pages */
        file->mapped = mapped;
    }
    if (descriptor >= 0) close(descriptor);
    return file->mapped;
}
