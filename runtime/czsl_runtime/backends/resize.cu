// Crops and resizes boxes of one frame with Pillow's antialiased filters. After a change, run `make ptx`.
//
// A block makes one row of one box's output. It first blends the frame's rows into shared memory, which reads the
// frame in order, and then blends along that row. The weights are computed here, so a box needs only its Crop.

typedef unsigned char Byte;

// A row of the table in resize_kernel.py. The last four fields are a Layout of preprocess.py.
struct Crop {
    const Byte* source;
    Byte* target;
    long long width, height;
    long long resized_width, resized_height, left, top;
};

// The input pixels from `start` up to `end`, which one output pixel blends along one axis.
struct Window {
    float centre, shrink;
    int start, end;
    float cubic;  // 1 or 0, as a factor, so that weight() has no branch

    __device__ Window(int position, int length, int resized_length, bool is_cubic) : cubic(is_cubic) {
        float scale = (float)length / resized_length;
        centre = (position + 0.5f) * scale;
        float stretch = fmaxf(scale, 1);  // widening the filter is what antialiases
        shrink = 1 / stretch;
        float reach = (1 + cubic) * stretch;
        start = max((int)(centre - reach + 0.5f), 0);
        end = min((int)(centre + reach + 0.5f), length);
    }

    // The triangle filter, or Keys' cubic with a = -0.5. A window's weights add up to about 1 / shrink.
    __device__ float weight(int pixel) const {
        float x = fabsf(pixel * shrink + (0.5f - centre) * shrink);
        float near = ((1.5f * cubic * x - 2.5f * cubic) * x + (cubic - 1)) * x + 1;
        float far = -0.5f * cubic * (x - 1) * (x - 2) * (x - 2);
        return x < 1 ? near : far;
    }
};

__device__ Byte to_level(float value) { return (Byte)fminf(fmaxf(value + 0.5f, 0), 255); }

// Blends `taps` rows of `count` bytes into `blended`, a Word at a time, and returns where the first byte went.
// Rounding out to whole words is safe, since memory is allocated in larger units.
template <typename Word>
__device__ const Byte* blend_rows(const Byte* first, int count, long long pitch, const int* weights, int taps,
                                  Byte* blended) {
    constexpr int size = sizeof(Word);
    int skipped = (unsigned long long)first % size;
    int total = 0;
    for (int tap = 0; tap < taps; ++tap) total += weights[tap];
    float normaliser = 1.0f / total;
    for (int offset = threadIdx.x * size; offset < skipped + count; offset += blockDim.x * size) {
        const Byte* source = first - skipped + offset;
        int sums[size] = {};
        for (int tap = 0; tap < taps; ++tap, source += pitch) {
            Word word = *(const Word*)source;
            for (int byte = 0; byte < size; ++byte) sums[byte] += weights[tap] * (int)(word >> 8 * byte & 255);
        }
        for (int byte = 0; byte < size; ++byte) blended[offset + byte] = to_level(sums[byte] * normaliser);
    }
    return blended + skipped;
}

// The grid is the output's height by the number of crops. Of a pixel's `channels`, the first three are read.
extern "C" __global__ void resize(const Crop* crops, long long pitch, int channels, int is_bgr, int is_cubic,
                                  int target_width) {
    extern __shared__ int weights[];  // followed by the blended row
    const Crop crop = crops[blockIdx.y];
    Byte* target = crop.target + 3 * target_width * blockIdx.x;

    int y = crop.top + blockIdx.x;
    if (y < 0 || y >= crop.resized_height) {  // padding
        for (int byte = threadIdx.x; byte < 3 * target_width; byte += blockDim.x) target[byte] = 0;
        return;
    }
    Window rows(y, crop.height, crop.resized_height, is_cubic);
    int taps = rows.end - rows.start;
    // In fixed point, since converting each byte to a float would cost more than its product.
    float unit = rows.shrink * (1 << 21);
    for (int tap = threadIdx.x; tap < taps; tap += blockDim.x) weights[tap] = rows.weight(rows.start + tap) * unit;
    __syncthreads();

    int start = Window(max((int)crop.left, 0), crop.width, crop.resized_width, is_cubic).start;
    int end = Window(crop.left + target_width - 1, crop.width, crop.resized_width, is_cubic).end;
    const Byte* first = crop.source + rows.start * pitch + start * channels;
    int count = (end - start) * channels;
    Byte* blended = (Byte*)(weights + taps);
    const Byte* row = pitch % 4 ? blend_rows<Byte>(first, count, pitch, weights, taps, blended)
                                : blend_rows<unsigned>(first, count, pitch, weights, taps, blended);
    __syncthreads();

    for (int column = threadIdx.x; column < target_width; column += blockDim.x) {
        int x = crop.left + column;
        float sums[3] = {};
        float total = 1;
        if (x >= 0 && x < crop.resized_width) {
            Window columns(x, crop.width, crop.resized_width, is_cubic);
            total = 0;
            for (int pixel = columns.start; pixel < columns.end; ++pixel) {
                float weight = columns.weight(pixel);
                total += weight;
                for (int c = 0; c < 3; ++c) sums[c] += weight * row[(pixel - start) * channels + c];
            }
        }
        for (int c = 0; c < 3; ++c) target[3 * column + (is_bgr ? 2 - c : c)] = to_level(sums[c] / total);
    }
}
