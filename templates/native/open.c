/* Opens and closes a model. */
#include <dlfcn.h>
#include <sys/mman.h>
#include <time.h>

#include "model.h"

#define MOST_THREADS 4096
#define NOTE_BYTES 1024

const char *qplan_error(void) { return failure(); }

/* The stage's own library, or else a twin that this CPU can run. */
static bool choose_library(qplan_model *model, Stage *stage) {
    char mismatch[NOTE_BYTES / 2], ignored[1];
    stage->library = stage->libraries.at;
    if (cpu_runs(stage->library, mismatch, sizeof mismatch)) return true;
    while (++stage->library < stage->libraries.at + stage->libraries.count) {
        if (!cpu_runs(stage->library, ignored, sizeof ignored)) continue;
        char *note = take(&model->heap, NOTE_BYTES, 1);
        if (note)
            snprintf(note, NOTE_BYTES, "%s %s; running its slower twin for this CPU", stage->place, mismatch);
        return (model->info.note = note);
    }
    return fail(
        "%s: it %s; compile it here, or with another or a lower `arch` for the device, such as x86-64-v3,"
        " x86-64 (with --weights int8, if it lacks ssse3) or aarch64-v8",
        stage->place, mismatch);
}

/* Zeros that take memory only as they are written. */
static void *reserve(const Stage *stage, size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        fail("%s: its cache cannot be reserved: %s; free some memory, or compile with a smaller"
             " workload.max_context",
             stage->place, strerror(errno));
        return NULL;
    }
    madvise(memory, bytes, MADV_NOHUGEPAGE); /* one token would take a huge page in every head */
    return memory;
}

static bool load_code(qplan_model *model, Stage *stage) {
    char path[PATH_MAX];
    if (!path_of(model, &model->files.at[stage->library->file], path)) return false;
    if (!(stage->handle = dlopen(path, RTLD_NOW | RTLD_LOCAL)))
        return fail("%s cannot be loaded: %s; put the bundle where programs may run", stage->place,
                    dlerror());
    __typeof__(qplan_stage_abi) *abi = dlsym(stage->handle, "qplan_stage_abi");
    if (!abi || abi() != QPLAN_STAGE_ABI)
        return fail("%s: it is for another version of this library; use the libqplan.so that came with it",
                    path);
    stage->run = dlsym(stage->handle, "qplan_stage_run");
    if (model->pool) return true;
    __typeof__(qplan_pool_new) *new_pool = dlsym(stage->handle, "qplan_pool_new");
    model->free_pool = dlsym(stage->handle, "qplan_pool_free");
    return (model->pool = new_pool()) || fail("there is no memory for the threads; free some");
}

static bool load_stage(qplan_model *model, Stage *stage) {
    stage->resident = take(&model->heap, stage->cache_bytes.count + stage->weights.count, sizeof(void *));
    if (!stage->resident || !load_code(model, stage)) return false;
    void **next = stage->resident;
    EACH(bytes, stage->cache_bytes) {
        if (!(*next++ = reserve(stage, *bytes))) return false;
    }
    EACH(file, stage->weights) {
        if (!(*next++ = map_file(model, &model->files.at[*file]))) return false;
    }
    EACH(each, stage->convolutions) {
        if (!(each->ring = take(&model->heap, each->rows * each->width, sizeof(float)))) return false;
    }
    return true;
}

static bool load_stages(qplan_model *model, int threads) {
    /* A stage's library names no other, and finds these in the global scope. */
    dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);
    dlopen("libpthread.so.0", RTLD_NOW | RTLD_GLOBAL);
    EACH(stage, model->stages) {
        if (threads || !stage->threads) stage->threads = threads ? threads : usable_cpus();
        if (!load_stage(model, stage)) return false;
    }
    return (model->values = take(&model->heap, model->value_count, sizeof *model->values)) &&
           (model->made = take(&model->heap, model->value_count, sizeof *model->made));
}

static bool prepare_decoder(qplan_model *model) {
    const Decoder *decoder = &model->decoder;
    model->info.vocabulary = decoder->vocabulary;
    model->info.max_context = decoder->max_context;
    model->info.prompt_tokens = decoder->prompt_tokens;
    model->info.new_tokens = decoder->new_tokens;
    model->info.has_text = decoder->texts_file != NONE;
    return (model->tokens = take(&model->heap, decoder->max_context + 1, sizeof(int64_t))) &&
           (model->scores = take(&model->heap, decoder->vocabulary, sizeof(float))) &&
           (model->scratch = take(&model->heap, decoder->vocabulary, sizeof(float))) &&
           (!model->info.has_text || load_texts(model));
}

static bool describe_inputs(qplan_model *model) {
    qplan_tensor *tensor = take(&model->heap, model->inputs.count, sizeof *tensor);
    int64_t *limit = take(&model->heap, model->inputs.count, sizeof *limit);
    if (!tensor || !limit) return false;
    model->info.inputs = tensor;
    model->info.input_limits = limit;
    model->info.input_count = model->inputs.count;
    EACH(input, model->inputs) {
        *tensor = (qplan_tensor){.name = input->name, .dtype = input->dtype};
        EACH(size, input->shape)
            tensor->shape[tensor->rank++] = *size < 0 ? model->axes.at[~*size].typical : *size;
        tensor++;
        *limit++ = input->limit;
    }
    return true;
}

static bool open_model(qplan_model *model, const char *folder, int threads) {
    if (!realpath(folder, model->folder))
        return fail("%s: %s; give the bundle's folder", folder, strerror(errno));
    if (!read_description(model)) return false;
    model->info.devices = model->devices.at;
    model->info.device_count = model->devices.count;
    EACH(stage, model->stages) {
        if (!choose_library(model, stage)) return false;
    }
    struct timespec stamped;
    clock_gettime(CLOCK_REALTIME, &stamped);
    if (!check_sizes(model)) return false;
    bool known = checked_before(model);
    if (!(known || check_hashes(model)) || !load_stages(model, threads) ||
        !(model->decoder.vocabulary ? prepare_decoder(model) : describe_inputs(model)) ||
        !check_unchanged(model))
        return false;
    model->watched_s = now_s();
    if (known) return true;
    if (!check_known_answer(model, NULL, NULL)) return false;
    note_checked(model, stamped);
    return true;
}

qplan_status qplan_open(const char *bundle_folder, int threads, qplan_model **model) {
    if (model) *model = NULL;
    if (!bundle_folder || !model) return status_of(fail("qplan_open: an argument is NULL"));
    if (threads < 0 || threads > MOST_THREADS)
        return status_of(
            fail("threads is %d; it must be from 1 to %d, or 0 for as planned", threads, MOST_THREADS));
    qplan_model *opened = calloc(1, sizeof *opened);
    if (!opened) return status_of(fail("there is no memory for the model; free some"));
    bool ok = open_model(opened, bundle_folder, threads);
    if (ok)
        *model = opened;
    else
        qplan_close(opened);
    return status_of(ok);
}

void qplan_close(qplan_model *model) {
    if (!model) return;
    if (model->pool) model->free_pool(model->pool);
    EACH(stage, model->stages) {
        for (size_t i = 0; stage->resident && i < stage->cache_bytes.count; i++)
            if (stage->resident[i]) munmap(stage->resident[i], stage->cache_bytes.at[i]);
        if (stage->handle) dlclose(stage->handle);
    }
    EACH(file, model->files) {
        if (file->mapped) munmap(file->mapped, file->bytes);
    }
    for (int64_t i = 0; model->made && i < model->value_count; i++) free(model->made[i]);
    free_texts(&model->text);
    release(&model->sequence.heap);
    release(&model->results);
    release(&model->heap);
    free(model->description.data);
    free(model);
}

const qplan_info *qplan_model_info(const qplan_model *model) { return model ? &model->info : NULL; }

qplan_status qplan_check(qplan_model *model, double *error, double *limit) {
    if (!model) return status_of(fail("qplan_check: the model is NULL"));
    bool ok = check_hashes(model) && check_known_answer(model, error, limit);
    if (!ok) forget_checked(model);
    return status_of(ok);
}
